"""The `kernelbook` command. It only parses and prints; each command imports what it needs, to start fast."""

import json
import signal
import sys
import warnings
from pathlib import Path
from typing import Any

import click

from kernelbook import __version__, files
from kernelbook.cli.printing import print_json, print_table, progress
from kernelbook.errors import InputError

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(version)s")
def app() -> None:
    """LLM kernel designs that run, check and cost themselves."""


@app.command()
@click.argument("notebooks", nargs=-1)
@click.option("-p", "--parameter", "parameters", nargs=2, multiple=True, metavar="NAME VALUE", help="Set a parameter.")
@click.option("--out", default="reports", show_default=True, metavar="DIR", help="The folder to write into.")
@_json_option
def report(notebooks: tuple[str, ...], parameters: tuple[tuple[str, str], ...], out: str, as_json: bool) -> None:
    """Run notebooks, and write each as .html, .ipynb and .json.

    A notebook is a number, a name or a path. The default is all of them.
    """
    from kernelbook import reports

    try:
        written = reports.write(notebooks, dict(parameters), Path(out).expanduser(), progress)
    except reports.Stopped as error:
        progress(f"error: {error}")
        sys.exit(error.exit_code)
    if as_json:
        print_json([str(path) for path in written])
    else:
        print(*written, sep="\n")


@app.command()
@click.argument("op")
@click.option("--device", required=True, metavar="D", help="A bundled device, or a TOML file.")
@click.option("--design", help="Default: the device's own.")
@click.option("--variant", default="after", show_default=True, help="before or after the pull request.")
@click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="Override a choice or a device figure.")
@click.option("--trace", metavar="FILE", help="Write the timeline here, for Perfetto.")
@_json_option
def explain(
    op: str, device: str, design: str | None, variant: str, settings: tuple[str, ...], trace: str | None, as_json: bool
) -> None:
    """Plan, time and check one op.

    OP is spelt as test-backend-ops spells it: 'MUL_MAT(m=8192,n=100,k=2048)'.
    """
    from kernelbook.designs import plan_with

    overrides = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, not {setting!r}")
        overrides[name.strip()] = value.strip()
    plan = plan_with(op, device, design, variant, overrides)

    from kernelbook.designs import explanation

    result = explanation.explain(plan)
    if trace:
        files.write_texts({Path(trace).expanduser(): json.dumps(result.trace())})
    if as_json:
        print_json(result.as_dict())
    else:
        print(result)
    if result.findings:
        progress("warning: this plan fails the check, so it can give a wrong answer")


@app.command()
@click.argument("device", required=False)
@_json_option
def devices(device: str | None, as_json: bool) -> None:
    """List the devices, or check one and print it as TOML."""
    from kernelbook.cost.device_files import device_file, standalone_text
    from kernelbook.designs import load_device

    if device is not None:
        loaded = load_device(device)
        if as_json:
            print_json(loaded.model_dump(exclude_none=True))
        else:
            print(standalone_text(device_file(device)), end="")
        return
    header = ["name", "title", "design"]
    rows = [[getattr(load_device(name), key) for key in header] for name in files.bundled("data/devices", ".toml")]
    if as_json:
        print_json([dict(zip(header, row, strict=True)) for row in rows])
    else:
        print_table(header, rows)


@app.command()
@_json_option
def validate(as_json: bool) -> None:
    """Score the cost models on left-out published measurements."""
    from kernelbook.studies.scorecard import scorecard

    scores = scorecard()
    if as_json:
        print_json(scores)
        return
    header = list(scores[0])
    rows = [[f"{v:.1%}" if isinstance(v, float) else str(v) for v in score.values()] for score in scores]
    print_table([name.replace("_", " ") for name in header], rows)
    print("\nErrors are of modelled against published tokens per second, on cells left out of the fit.")
    print("Those of a speedup are differences: 1.05x for a published 1.01x is 4%.")


@app.command()
@click.argument("filters", nargs=-1)
@click.option("--rounds", default=9, show_default=True, help="Times that each contender is timed.")
@click.option("--plot", metavar="FILE", help="Draw the result here, as PNG.")
@click.option("--gpu", is_flag=True, help="Time the GPU kernels instead. The default if JAX has a GPU.")
@click.option("--list", "only_list", is_flag=True, help="Name the cases, and time nothing.")
@_json_option
def bench(filters: tuple[str, ...], rounds: int, plot: str | None, only_list: bool, gpu: bool, as_json: bool) -> None:
    """Time the tuned ops beside ggml, NumPy's BLAS and XLA.

    A filter picks the cases that have all of its words: 'prefill q4_0'. The default is every case.
    """
    from kernelbook.cli import benchmark

    benchmark.main(filters, rounds, Path(plot).expanduser() if plot else None, only_list, gpu, as_json)


@app.command()
@click.argument("source", required=False, metavar="[TEXT]")
@click.option("--device", default="npu2", show_default=True, metavar="D", help="npu1 and npu2 have the same limits.")
@click.option("--tile", default="shim", show_default=True, help="shim, mem or core.")
@click.option("--elem-bytes", type=int, help="1, 2 or 4, unless the text gives a type.")
@click.option("--offset", type=int, help="In elements. Default: 0.")
@click.option("--sizes", metavar="A,B,C,D", help="In elements, outermost first.")
@click.option("--strides", metavar="A,B,C,D")
@click.option("--buffer-size", type=int, help="The buffer's elements, to find access beyond it.")
@_json_option
def bd(**options: Any) -> None:
    """Check a DMA buffer descriptor of an AMD NPU, and repair it. Exits 1 if it is illegal.

    TEXT is MLIR or Python with aie.dma_bd, aiex.npu.dma_memcpy_nd or TensorAccessPattern in it, a file of such, or -.
    """
    from kernelbook.cli import descriptors

    sys.exit(0 if descriptors.main(**options) else 1)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: progress(f"warning: {message}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        app()
    except InputError as error:
        progress(f"error: {error}")
        sys.exit(2)
