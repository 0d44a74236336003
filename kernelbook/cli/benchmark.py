"""What `kernelbook bench` prints."""

from math import isnan
from pathlib import Path
from typing import Any

from kernelbook import files
from kernelbook.bench.cases import Case, matching
from kernelbook.cli.printing import print_json, progress
from kernelbook.errors import InputError, require_count
from kernelbook.text import Table, duration


def _shown(number: float | None, template: str) -> str:
    return "-" if number is None or isnan(number) else template.format(number)


def _case_row(result: dict[str, Any], names: list[str]) -> list[str]:
    spread = (result["high"] - result["low"]) / 2 / result["seconds"]
    peers = {name: duration(seconds) for name, seconds in result["peers"].items()}
    peers |= dict.fromkeys(result["missing"], "missing")
    return [
        result["case"],
        f"{duration(result['seconds'])} +-{spread:.0%}",
        *(peers.get(name, "-") for name in names),
        "busy" if result["disturbance"] else "{ratio:.2f}x ({ratio_low:.2f} to {ratio_high:.2f})".format_map(result),
        _shown(result["roofline_share"], "{:.0%} of " + result["bound"]),
        f"{result['read_bandwidth'] / 1e9:.0f}",
    ]


def _defaults_to_gpu() -> bool:
    """Where there is a GPU that the kernels cannot use, the CPU's are timed instead."""
    import jax

    if jax.default_backend() != "gpu":
        return False
    from kernelbook.bench import run
    from kernelbook.ops.gpu import platform_refusal

    reason = platform_refusal()
    if reason:
        progress(f"warning: timing the CPU kernels, since the GPU kernels cannot run here: {reason}")
        run.leave_gpu()
    return not reason


def _print_tables(results: list[dict[str, Any]], machine: dict[str, Any], rounds: int) -> None:
    from kernelbook.bench import run

    print(f"Measured here on {machine['threads']} threads: medians and quartiles of {rounds} alternating rounds.")
    for name, build in machine["builds"].items():
        print(f"{name}: {build or 'missing'}")
    peaks = ", ".join(f"{name} {rate / 1e9:,.0f} GOP/s" for name, rate in machine["peaks"].items())
    print(f"Peaks{', measured while busy' if machine['disturbance'] else ''}: {peaks}", end="\n\n")
    names = list(dict.fromkeys(name for result in results for name in (*result["missing"], *result["peers"])))
    header = ["case", "kernelbook", *names, "fastest peer / ours", "roofline", "plain read, GB/s"]
    print(Table(header, [_case_row(result, names) for result in results]).text(), end="\n\n")
    if disturbed := [result["disturbance"] for result in results if result["disturbance"]]:
        print(f"No ratio for {len(disturbed)} of {len(results)} cases, since this machine was busy: {disturbed[0]}.")
        print("Run them again when it is quiet.", end="\n\n")
    if len(disturbed) == len(results):
        return

    users = [name for name in machine["builds"] if name not in ("kernelbook", *run.USUAL_PEERS)]
    apart = {f"against {name}": run.against(results, [name]) for name in users}
    if users:
        apart["against the others"] = run.against(results, run.USUAL_PEERS)
    templates = {
        "cases": "{:.0f}",
        "ratio": "{:.2f}x",
        "target": "{:g}x",
        "least": "{:.2f}x",
        "behind": "{:.0f}",
        "roofline_share": "{:.0%}",
    }
    rows = []
    for row, own in run.summary(results).iterrows():
        cells = [_shown(own[column], template) for column, template in templates.items()]
        rows.append([str(row), *cells, *(_shown(one[row], "{:.2f}x") for one in apart.values())])
    print(Table(["row", "cases", "geometric mean", "target", "least", "behind", "roofline", *apart], rows).text())


def _with_a_peer(cases: list[Case], has_llama_bench: bool) -> list[Case]:
    kept = [case for case in cases if has_llama_bench or not case.is_model]
    lack = "a whole model is timed against llama-bench, so it needs --ggml with a build that has that"
    if not kept:
        raise InputError(lack)
    if len(kept) < len(cases):
        progress(f"note: {lack}. Those cases are left out")
    return kept


def _plot_file(name: str) -> Path:
    from kernelbook.book.plots.style import PNG_MARK

    path = Path(name).expanduser()
    files.require_replaceable(path, "a plot", PNG_MARK)
    if not (path.suffix.lower() == ".png" and path.parent.is_dir()):
        raise InputError(f"--plot takes a .png file in a folder that exists, not {path}")
    return path


def main(
    filters: tuple[str, ...],
    rounds: int,
    plot: str | None,
    only_list: bool,
    gpu: bool,
    as_json: bool,
    ggml: tuple[str, ...],
) -> None:
    plot_file = _plot_file(plot) if plot else None
    on_gpu = gpu or (not only_list and _defaults_to_gpu())
    cases = matching(filters, on_gpu)
    require_count("rounds", rounds)
    if on_gpu and ggml:
        raise InputError("--ggml times a build's CPU backend: leave out --gpu, and set JAX_PLATFORMS=cpu")
    if only_list:
        print_json([case.name for case in cases]) if as_json else print(*(case.name for case in cases), sep="\n")
        return

    from kernelbook.bench import ggml_builds, run

    builds = [] if on_gpu else ggml_builds.with_the_users(ggml)
    cases = _with_a_peer(cases, any(build.llama_bench for build in builds))
    machine = run.gpu() if on_gpu else run.machine(builds)
    if not (on_gpu or machine["builds"]["ggml"]):
        progress("warning: ggml is missing, so the ratios leave it out. docs/ops.md says how to install it")
    results = run.run(cases, rounds, machine, builds, progress)
    if as_json:
        print_json([result | {"machine": machine} for result in results])
    else:
        _print_tables(results, machine, rounds)
    if plot_file:
        from kernelbook.book.plots.bar_charts import benchmark

        benchmark(results, run.summary(results)).save(plot_file)
