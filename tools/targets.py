"""Measure the figures of docs/speed.md on this machine. Run nothing else meanwhile."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from itertools import product

ROUNDS = 41

LAYER = """
import sys, time
import kernelbook as kb
from kernelbook.book import et

case, spent = et.Case(), 0
for name in case.shapes:
    w, x = case.weight(name), case.activation(name, 512)
    start = time.perf_counter()
    for _ in name.split(", "):
        kb.run(case.plan(name, 512, sys.argv[1]), w, x).block_until_ready()
    spent += time.perf_counter() - start
print(f"One Llama-3.2-1B layer at 512 tokens through kb.run, {sys.argv[1]}: {spent:.1f} s with compilation")
"""


def report() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("empty", "filled"):
            command = [sys.executable, "-m", "kernelbook", "report", "01", "--out", folder]
            start = time.perf_counter()
            subprocess.run(command, env=os.environ | {"KERNELBOOK_CACHE": folder}, check=True, capture_output=True)
            seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            print(f"Report 01, {cache} kernel cache: {seconds:.0f} s, largest process {peak / 1e9:.2f} GB")


def products() -> None:
    from kernelbook.book import et  # not before the report, which would then count this process's memory

    case = et.Case(tokens=64, rounds=ROUNDS)
    print(f"f32, {case.shapes[case.largest]}, {ROUNDS} rounds: {et.machine()}")
    table = et.timings(case, case.largest).drop(columns="peer")
    table[["seconds", "low", "high"]] *= 1e3
    print(table.rename(columns={"seconds": "ms"}).round(2).to_string())


def layouts() -> None:
    from kernelbook import plan
    from kernelbook.book import hexagon

    seconds = []
    for case in map(hexagon.Case, ["gemma-4-e2b", "qwen3.5-2b", "gpt-oss-20b", "gemma-4-26b"]):
        for name, tokens, depth in product(case.parts, [1, 48, 1024], [0, 32768]):
            op = case.op(name, tokens, depth)
            seconds.append(statistics.median(timeit.repeat(partial(plan, op, case.device), number=1, repeat=5)))
    middle, most = statistics.median(seconds) * 1e3, max(seconds) * 1e3
    print(f"Hexagon plans of {len(seconds)} ops: median {middle:.2f} ms, slowest {most:.1f} ms")


report()
for variant in ("before", "after"):
    subprocess.run([sys.executable, "-c", LAYER, variant], check=True)
products()
layouts()
