"""Measure the figures of docs/ops.md, apart from the benchmark's. Run nothing else meanwhile.

Name some of them to measure only those. A GGUF file among the arguments supplies real weights.
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import gguf
import nbformat

import kernelbook as kb
from kernelbook import files
from kernelbook.catalogue import load_device
from kernelbook.descriptors import Pattern, equivalent
from kernelbook.models.gguf_header import read_header
from kernelbook.spelling import parse_op

LAYER = """
import sys, time
import kernelbook as kb
import numpy as np

spent, random = 0, np.random.default_rng(0)
for op in kb.estimate("llama-3.2-1b", "et-soc-1", "F32", 512, 0).calls().query("kernel == 'pipelined'").op:
    w, x = (random.standard_normal((rows, op.k), np.float32) for rows in (op.rows, op.tokens))
    start = time.perf_counter()
    kb.run(kb.plan(op, "et-soc-1", variant=sys.argv[1]), w, x).block_until_ready()
    spent += time.perf_counter() - start
print(f"One Llama-3.2-1B layer at 512 tokens through kb.run, {sys.argv[1]}: {spent:.1f} s with compilation")
"""
FIRST_CALL = """
import sys, time
import numpy as np, kernelbook as kb

w, x, cache = kb.quantize(np.ones((2, 64, 64)), "q4_0"), np.ones((2, 40, 64)), np.ones((2, 99, 64), np.float16)
start = time.perf_counter()
eval(sys.argv[1]).block_until_ready()
print(f"{time.perf_counter() - start:.2f} s")
"""
TUNE = """
import sys, time
import kernelbook as kb

start = time.perf_counter()
table = eval(sys.argv[1])
print(f"{len(table)} distinct plans and {len(table.rejected)} rejected in {time.perf_counter() - start:.1f} s")
"""
# Of about 500 candidates each.
TUNINGS = {
    "Hexagon's matmul": """kb.tune("MUL_MAT(type_a=q4_0,m=2048,n=512,k=2048)", "s26+", prep_threads=[1, 2, 4, 8],
        chunk_tokens=range(64, 513, 64), chunk_rows=range(64, 1025, 64))""",
    "Hexagon's attention": """kb.tune("FLASH_ATTN_EXT(hsk=128,hsv=128,nh=8,nr23=[4,1],kv=2048,nb=512)", "s26+",
        block_tokens=range(16, 513, 16), block_keys=range(64, 1025, 64))""",
    "RDNA's matmul": """kb.tune("MUL_MAT(m=32,n=512,k=2048)", "gfx1151", double_buffered=[False, True],
        tile_tokens=range(1, 11), depth=range(5), grid=[8, 16, 20, 32, 40])""",
    "a GPU's GEMM": f"""kb.tune("MUL_MAT(type_a=f16,type_b=f16,type_d=f16,m=4096,n=4096,k=4096)", "h100-sxm",
        __import__("runpy").run_path({str(Path(__file__).with_name("gpu_timings.py"))!r})["Gemm"], stages=range(1, 6),
        tile_tokens=[16, 32, 64, 128, 256], tile_rows=[16, 32, 64, 128, 256], tile_k=[16, 32, 64, 128])""",
    "ET's matmul": """kb.tune("MUL_MAT(m=2048,n=512,k=2048)", "et-soc-1", window=range(1, 11),
        buffer_depth=range(1, 6), reuse=[1, 2, 3, 4, 6, 8, 12, 16, 24, 32])""",
}
CALLS = [
    "kb.mul_mat(w, x)",
    "kb.mul_mat(cache, x)",
    "kb.mul_mat_id(w, x[:, :1], [[0], [1]])",
    "kb.flash_attn_ext(x[:, :1], cache, cache)",
    "kb.flash_attn_ext(x, cache, cache)",
]


def python(*arguments: str, cache: str | None = None) -> str:
    environment = os.environ | ({"KERNELBOOK_CACHE": cache} if cache else {})
    return subprocess.run(
        [sys.executable, *arguments], env=environment, check=True, capture_output=True, text=True
    ).stdout.strip()


def median_ms(call: Callable[[], object], repeat: int = 9) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=repeat)) * 1e3


def reports() -> None:
    import resource

    with tempfile.TemporaryDirectory() as folder:
        for jobs in "12":
            start = time.perf_counter()
            python("-m", "kernelbook", "report", "--jobs", jobs, "--out", folder, cache=f"{folder}/cache{jobs}")
            print(f"All reports, {jobs} at a time, from an empty kernel cache: {time.perf_counter() - start:.0f} s")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"The largest process: {peak / 1e9:.2f} GB")


def layer() -> None:
    for variant in ("before", "after"):
        print(python("-c", LAYER, variant))


def first_calls() -> None:
    for call in CALLS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{call}: {' then '.join(python('-c', FIRST_CALL, call, cache=folder) for _ in range(2))}")


def layouts() -> None:
    times, device = [], load_device("s26+")
    for model in ["gemma-4-e2b", "qwen3.5-2b", "gpt-oss-20b", "gemma-4-26b"]:
        calls = kb.estimate(model, device, n_prompt=[1, 48, 1024], n_gen=0, depth=[0, 32768], ubatch=1024).calls()
        for op in calls.query("kind in ['matmul', 'experts', 'attention']").op.unique():
            times.append(median_ms(partial(kb.plan, op, device), 5))
    print(f"Hexagon plans of {len(times)} ops: median {statistics.median(times):.2f} ms, slowest {max(times):.1f} ms")


def descriptors() -> None:
    ops = (f"MUL_MAT(type_a=bf16,m=448,n=1,k=64,bs=[{batches},1])" for batches in (4, 1536))
    few, many = (median_ms(partial(kb.plan, parse_op(op), load_device("npu2")), 1001) for op in ops)
    print(f"A coalesced plan: {few:.3f} ms for 4 batches, {many:.3f} ms for 1,536")
    whole, split = Pattern(0, (1000, 10**6), (2**21, 1)), Pattern(0, (1000, 1000, 1000), (2**21, 1000, 1))
    unrolled = [Pattern(batch * 2**21, (10**6,), (1,)) for batch in range(1000)]
    one, each = (median_ms(partial(equivalent, side, [split])) for side in ([whole], unrolled))
    print(f"Equivalence of 10^9 addresses: {one:.2f} ms for two patterns, {each:.0f} ms against 1,000")
    command = ["-m", "kernelbook", "bd", "--elem-bytes=2", "--sizes=1,192,4,896", "--strides=0,28672,896,1"]
    print(f"kernelbook bd: {median_ms(partial(python, *command)):.0f} ms")


def logs() -> None:
    real = files.ROOT / "tests" / "logs" / "real"
    (md, rule, *rows), (header, *lines) = (real.joinpath(n).read_text().splitlines() for n in ("md.md", "csv.csv"))
    record, insert = json.loads(real.joinpath("json.json").read_text())[0], real.joinpath("sql.sql").read_text()
    forms: dict[str, tuple[str, Callable[[int], str]]] = {
        "Markdown": (f"{md}\n{rule}\n", lambda n: rows[0].replace("pp8", f"pp{n}")),
        "csv": (f"{header}\n", lambda n: lines[0].replace('"8","0"', f'"{n}","0"')),
        "JSON": ("", lambda n: json.dumps(record | {"n_prompt": n}, indent=2)),
        "SQL": ("", lambda n: insert.splitlines()[-6].replace("'8', '0'", f"'{n}', '0'")),
        "ops": (
            "",
            lambda n: f"  MUL_MAT(type_a=f16,type_b=f32,m=64,n={n},k=64,bs=[1,1]): 9 runs - 4.25 us/run - 1 kB/run",
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (start, line) in forms.items():
            times = []
            for count in (25_000, 100_000):
                (path := Path(folder) / "log").write_text(start + "".join(f"{line(n + 1)}\n" for n in range(count)))
                times.append(median_ms(partial(python, "-m", "kernelbook", "read", str(path), "--json"), 3) / 1e3)
            both = median_ms(partial(python, "-m", "kernelbook", "compare", str(path), str(path)), 1) / 1e3
            print(f"{name}: read 25,000 rows {times[0]:.1f} s, 100,000 {times[1]:.1f} s; compare two such {both:.1f} s")


def estimates() -> None:
    for model, device in [("gemma-4-26b", "x2-elite"), ("qwen3.6-35b-a3b", "gfx1151"), ("llama-3.2-1b", "et-soc-1")]:
        cold = median_ms(partial(python, "-m", "kernelbook", "estimate", model, "--device", device), 3) / 1e3
        first, lengths = kb.estimate(model, device), iter(range(300, 400, 7))
        warm = median_ms(partial(kb.estimate, model, device))
        other = median_ms(lambda m=model, d=device, n=lengths: kb.estimate(m, d, None, next(n)))
        sweep = median_ms(partial(first.sweep, "dram_bandwidth", range(1, 1001)), 3)
        print(
            f"{model} on {device}: {cold:.1f} s; again {warm:.0f} ms; new length {other:.0f} ms; sweep {sweep:.0f} ms"
        )
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder) / "words.gguf", "llama")
        writer.add_token_list([f"token{n}" for n in range(262_144)])
        writer.add_token_merges([f"a{n} b" for n in range(514_906)])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        print(f"A header with 777,050 strings: {median_ms(partial(read_header, path), 3):.0f} ms")


def tuning() -> None:
    """Each in a process of its own, so that nothing is remembered."""
    for name, call in TUNINGS.items():
        print(f"kb.tune, {name}: {python('-c', TUNE, call)}")


def explorers() -> None:
    """Each slider goes through all of its values, none of which has been drawn before."""
    from kernelbook.book import explorer

    shown: list[Any] = []
    explorer.display = lambda *things, **_: shown.extend(things)
    for name, path in files.bundled("notebooks", ".ipynb").items():
        names: dict[str, Any] = {}
        with contextlib.redirect_stdout(io.StringIO()):
            for cell in nbformat.read(path, 4).cells:
                if cell.cell_type == "code":
                    exec(cell.source, names)
        times = []
        for slider in shown[-2].children[:-1]:  # the widget, and then its still picture
            start = slider.value
            times += [median_ms(partial(setattr, slider, "value", v), 1) for v in slider.options if v != start]
            slider.value = start
        print(f"{name}: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms")


def real_weights() -> None:
    import numpy as np

    from kernelbook.ops.reference import mul_mat, nmse

    for path in (argument for argument in sys.argv if argument.endswith(".gguf")):
        names = [t.name for t in gguf.GGUFReader(path).tensors if t.name.startswith("blk.") and len(t.shape) == 2]
        random, errors = np.random.default_rng(0), []
        for name, type in product(names, ["q4_0", "q4_1", "q8_0", "mxfp4"]):
            w = kb.quantize(kb.load_weight(path, name), type)
            x = random.standard_normal((8, w.shape[1]))
            x[:, random.random(w.shape[1]) < 0.01] *= 50
            x[:, :32] = 0
            errors.append(nmse(kb.mul_mat(w, x), mul_mat(kb.dequantize(w), x)))
        print(f"NMSE of {len(names)} real matrices x 4 types: median {np.median(errors):.1e}, worst {max(errors):.1e}")


# The reports go first, since they would otherwise count this process's memory.
for target in (reports, layer, first_calls, layouts, descriptors, logs, estimates, tuning, explorers, real_weights):
    if target.__name__ in sys.argv or all(argument.endswith(".gguf") for argument in sys.argv[1:]):
        target()
