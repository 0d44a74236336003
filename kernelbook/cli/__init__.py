"""The `kernelbook` command. It only parses and prints; each command imports what it needs, to start fast."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from kernelbook import __version__, files, machine
from kernelbook.cli import logs, models, options
from kernelbook.cli.printing import console, print_json, progress
from kernelbook.text import Table

_TRACE_MARK = rb'\A\{"traceEvents": \[\{"ph": "M", "pid": 1, "name": "process_name", "args": [^\n]{,2000}?, modelled"\}'


@click.group(cls=options.Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(version)s")
def app() -> None:
    """LLM kernel designs that run, check and cost themselves."""


@app.command()
@click.argument("notebooks", nargs=-1)
@click.option("-p", "--parameter", "parameters", nargs=2, multiple=True, metavar="NAME VALUE", help="Set a parameter.")
@click.option("--out", default="reports", show_default=True, metavar="DIR", help="The folder to write into.")
@click.option("--grid", metavar="FILE.yaml", help="Run every combination of the values in this file.")
@click.option("--jobs", default=min(machine.cores(), 2), show_default=True, help="Reports to run side by side.")
@options.as_json
def report(
    notebooks: tuple[str, ...],
    parameters: tuple[tuple[str, str], ...],
    out: str,
    grid: str | None,
    jobs: int,
    as_json: bool,
) -> None:
    """Run notebooks, and write each as .html, .ipynb and .json.

    A notebook is a number, a name or a path. The default is all of them.
    """
    from kernelbook.reports import batch

    given = options.by_name("-p", parameters)
    written, failures = batch.write(notebooks, given, Path(out).expanduser(), progress, grid, jobs)
    if as_json:
        print_json([str(path) for path in written])
    elif written:
        print(*written, sep="\n")
    for error in failures:
        progress(f"error: {error}")
    if codes := {error.exit_code for error in failures}:
        sys.exit(130 if 130 in codes else min(codes))


@app.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[DIR] [JUPYTER OPTIONS]...")
def lab(arguments: tuple[str, ...]) -> None:
    """Copy the notebooks into DIR (default: kernelbook-notebooks), and open JupyterLab there.

    No file is ever replaced: beside a copy from another release goes the current one, as NAME_v2.
    Further options, such as --no-browser, go to JupyterLab.
    """
    from kernelbook.reports.lab import copy_out, open_lab

    name, *rest = arguments if arguments and not arguments[0].startswith("-") else ("kernelbook-notebooks", *arguments)
    folder = Path(name).expanduser()
    for old, current in copy_out(folder).items():
        progress(f"{old} is not from this release, and is kept as it is: use {current.name} beside it")
    sys.exit(open_lab(folder, rest))


@app.command()
@click.argument("op")
@options.device
@options.design
@options.variant
@options.settings
@click.option("--trace", metavar="FILE", help="Write the timeline here, for Perfetto. It replaces only a trace.")
@options.as_json
def explain(
    op: str, device: str, design: str | None, variant: str, settings: tuple[str, ...], trace: str | None, as_json: bool
) -> None:
    """Plan, time and check one op. Exits 1 if the check fails.

    OP is spelt as test-backend-ops spells it: 'MUL_MAT(m=8192,n=100,k=2048)'.
    """
    from kernelbook.catalogue import plan_with

    if trace:
        files.require_replaceable(Path(trace).expanduser(), "a trace", _TRACE_MARK)
    plan = plan_with(op, device, design, variant, options.assignments("--set", settings))

    from kernelbook.design import explanation

    result = explanation.explain(plan)
    if trace:
        files.write_texts({Path(trace).expanduser(): json.dumps(result.trace())})
    if as_json:
        print_json(result.as_dict())
    else:
        print(result)
    if result.findings:
        progress("this plan fails the check, so it can give a wrong answer")
        sys.exit(1)


@app.command()
@click.argument("device", required=False)
@options.as_json
def devices(device: str | None, as_json: bool) -> None:
    """List the devices, or check one and print it as TOML."""
    from kernelbook.catalogue import load_device
    from kernelbook.device.backends import backends_of
    from kernelbook.device.device_files import bundled_devices, device_file, read_device, standalone_text

    if device is not None:
        loaded = load_device(device)
        if as_json:
            print_json(loaded.model_dump(exclude_none=True))
        else:
            print(standalone_text(device_file(device)), end="")
        return
    listed = []
    for name, path in bundled_devices().items():
        one = read_device(path)
        listed.append({"name": name, "title": one.title, "design": one.design, "backends": backends_of(one)})
    listed.append(
        {"name": "host", "title": "This machine, measured on first use", "design": "roofline", "backends": ["cpu"]}
    )
    if as_json:
        print_json(listed)
    else:
        rows = [[one["name"], one["title"], one["design"], ", ".join(one["backends"])] for one in listed]
        print(Table(list(listed[0]), rows).text())


@app.command()
@options.as_json
def validate(as_json: bool) -> None:
    """Score the cost models on left-out published measurements."""
    from kernelbook.fit.scorecard import scorecard

    scores = scorecard()
    if as_json:
        print_json(scores)
        return
    header = list(scores[0])
    rows = [
        [f"{v:.1%}" if isinstance(v, float) else str("" if v is None else v) for v in score.values()]
        for score in scores
    ]
    print(Table([name.replace("_", " ") for name in header], rows).text())
    print("\nErrors are of modelled against published tokens per second, on cells left out of the fit.")
    print("Those of a speedup are differences: 1.05x for a published 1.01x is 4%.")
    print("Coverage is the share of those cells that their 80% intervals hold.")
    print("From gpu-model on, each device and model counts once, and the predictions were stored with the fit.")


@app.command()
@click.argument("filters", nargs=-1)
@click.option("--rounds", default=9, show_default=True, help="Times that each contender is timed.")
@click.option("--plot", metavar="FILE", help="Draw the result here, as PNG.")
@click.option("--gpu", is_flag=True, help="Time the GPU kernels instead. The default if JAX has a GPU.")
@click.option(
    "--ggml", multiple=True, metavar="DIR", help="Also time your build of ggml or ik_llama.cpp, in this folder."
)
@click.option("--list", "only_list", is_flag=True, help="Name the cases, and time nothing.")
@options.as_json
def bench(**arguments: Any) -> None:
    """Time the tuned ops beside ggml, NumPy's BLAS and XLA.

    A filter picks the cases that have all of its words: 'prefill q4_0'. The default is every case.
    """
    from kernelbook.cli import benchmark

    benchmark.main(**arguments)


@app.command()
@click.argument("source", required=False, metavar="[TEXT]")
@click.option("--device", default="npu2", show_default=True, metavar="D", help="npu1 and npu2 have the same limits.")
@click.option("--tile", help="shim, mem or core. Default: that of the MLIR region around it, or else shim.")
@click.option("--elem-bytes", type=int, help="1, 2 or 4, unless the text gives a type.")
@click.option("--offset", type=int, help="In elements. Default: 0.")
@click.option("--sizes", metavar="A,B,C,D", help="In elements, outermost first.")
@click.option("--strides", metavar="A,B,C,D")
@click.option("--buffer-size", type=int, help="The buffer's elements, to find access beyond it.")
@options.as_json
def bd(**arguments: Any) -> None:
    """Check a DMA buffer descriptor of an AMD NPU, and repair it. Exits 1 if it is illegal.

    TEXT is MLIR or Python with aie.dma_bd, aiex.npu.dma_memcpy_nd or TensorAccessPattern in it, a file of such, or -.
    """
    from kernelbook.cli import descriptors

    sys.exit(0 if descriptors.main(**arguments) else 1)


for _command in (models.estimate, models.calibrate, logs.read, logs.compare):
    app.add_command(_command)


def main() -> None:
    with console():
        app()
