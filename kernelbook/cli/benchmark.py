"""What `kernelbook bench` prints."""

from pathlib import Path
from typing import Any

from kernelbook.bench.cases import matching
from kernelbook.cli.printing import print_json, progress
from kernelbook.display import duration
from kernelbook.errors import InputError, require_count
from kernelbook.text import Table

_PEERS = ("ggml", "ggml repacked", "BLAS", "XLA")


def _case_row(result: dict[str, Any]) -> list[str]:
    spread = (result["high"] - result["low"]) / 2 / result["seconds"]
    peers = {name: duration(seconds) for name, seconds in result["peers"].items()}
    peers |= dict.fromkeys(result["missing"], "missing")
    return [
        result["case"],
        f"{duration(result['seconds'])} +-{spread:.0%}",
        *(peers.get(name, "-") for name in _PEERS),
        "{ratio:.2f}x ({ratio_low:.2f} to {ratio_high:.2f})".format_map(result),
        "{roofline_share:.0%} of {bound}".format_map(result),
        f"{result['read_bandwidth'] / 1e9:.0f}",
    ]


def _defaults_to_gpu() -> bool:
    """Where there is a GPU that the kernels cannot use, the CPU's are timed instead."""
    import jax

    if jax.default_backend() != "gpu":
        return False
    from kernelbook.bench import run

    reason = run.gpu_refusal()
    if reason:
        progress(f"warning: timing the CPU kernels, since the GPU kernels cannot run here: {reason}")
        run.leave_gpu()
    return not reason


def main(
    filters: tuple[str, ...], rounds: int, plot: Path | None, only_list: bool, on_gpu: bool, as_json: bool
) -> None:
    on_gpu = on_gpu or (not only_list and _defaults_to_gpu())
    cases = matching(filters, on_gpu)
    require_count("rounds", rounds)
    if plot and not (plot.suffix.lower() == ".png" and plot.parent.is_dir()):
        raise InputError(f"--plot takes a .png file in a folder that exists, not {plot}")
    if only_list:
        print_json([case.name for case in cases]) if as_json else print(*(case.name for case in cases), sep="\n")
        return

    from kernelbook.bench import run

    machine = run.gpu() if on_gpu else run.machine()
    if not (on_gpu or machine["builds"]["ggml"]):
        progress("warning: ggml is missing, so the ratios leave it out. docs/speed.md says how to install it")
    results = run.run(cases, rounds, machine["peaks"], progress)
    if as_json:
        print_json([result | {"machine": machine} for result in results])
    else:
        print(f"Measured here on {machine['threads']} threads: medians and quartiles of {rounds} alternating rounds.")
        print(*(f"{name}: {build or 'missing'}" for name, build in machine["builds"].items()), sep="\n")
        print(
            "Peaks: " + ", ".join(f"{name} {rate / 1e9:,.0f} GOP/s" for name, rate in machine["peaks"].items()),
            end="\n\n",
        )
        header = ["case", "kernelbook", *_PEERS, "fastest peer / ours", "roofline", "plain read, GB/s"]
        print(Table(header, [_case_row(result) for result in results]).text())
        print()
        template = "{Index}|{cases}|{ratio:.2f}x|{target:g}x|{least:.2f}x|{roofline_share:.0%}"
        rows = [template.format_map(row._asdict()).split("|") for row in run.summary(results).itertuples()]
        print(Table(["row", "cases", "geometric mean", "target", "least", "roofline"], rows).text())
    if plot:
        from kernelbook.plots.bars import benchmark

        benchmark(results, run.summary(results)).save(plot)
