"""Scoring the GPU model on timings that were left out of its fit, and storing the fit and the scores."""

import argparse
import re
from pathlib import Path
from statistics import NormalDist
from typing import Any

import gpu_fit
import gpu_ladders
import gpu_timings
import jax
import numpy as np
import pandas as pd
import tomlkit
from scipy.stats import kendalltau

import kernelbook as kb
from kernelbook import catalogue, files
from kernelbook.design import MulMat
from kernelbook.design.plan import seconds_of
from kernelbook.device import gpu
from kernelbook.device.gpu import Constants
from kernelbook.text import Table

CASE = ["series", "gpu", "tokens", "rows", "k", "x_type", "w_type", "x_along_k", "w_along_k"]
_HEADING = "# Written by tools/gpu_timings.py, from published timings. device/gpu.py uses each constant.\n\n"
_EDGE = NormalDist().inv_cdf(0.9)  # of an 80% interval
_NEAR = 1.25  # the plans within this factor of the modelled best are those that a search must tell apart
_LARGE_STEP = 1.1
_SHORT_LIST = 5
_COMPARED = 60  # rows, whose times `kb.explain` gives too


def read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def left_out(table: pd.DataFrame) -> tuple[pd.DataFrame, Constants]:
    """With each row's time from a fit that saw no row of its GPU, and the constants to ship.

    Those never see the ladders of notebook 09.
    """
    rows = gpu_fit.all_traced(table)
    with jax.enable_x64(True):
        problem = gpu_fit.Problem(table, rows)
        may_be_used = ~table["series"].isin(read(files.ROOT / "data/measurements/gpu-ladders.csv")["series"]).to_numpy()
        of_all = problem.solved(may_be_used, np.log(gpu_fit.GUESS))
        modelled = np.zeros(len(table))
        for _, numbers in table.groupby("gpu").indices.items():
            used = may_be_used.copy()
            used[numbers] = False
            modelled[numbers] = problem.predicted(problem.solved(used, np.log(gpu_fit.GUESS)))[0][numbers]
        shipped = problem.predicted(np.log(gpu.shipped_fit().constants))[0]
    table = table.assign(
        time_us=table["time_us"].astype(float),
        model=np.where(problem.is_taken, np.exp(modelled) * 1e6, np.nan),
        shipped=np.exp(shipped) * 1e6,
        weight=problem.weights,
        spills=problem.spills,
    )
    table["miss"] = np.log(table["model"] / table["time_us"])
    table["error"] = np.expm1(table["miss"]).abs().fillna(1)
    return table, Constants(*(float(f"{value:.4g}") for value in np.exp(of_all)))


def _deviation(misses: pd.Series, weights: Any = None) -> float:
    """That of a normal law whose 80% interval holds as many of them."""
    return float(np.quantile(misses.abs(), 0.8, weights=weights, method="inverted_cdf")) / _EDGE


def errors_of(gemms: pd.DataFrame) -> dict[str, float]:
    taken = gemms.dropna(subset="miss")
    usual, spilling = taken[~taken["spills"]], taken[taken["spills"]]
    whole = _deviation(usual["miss"], usual["weight"])
    pairs = []
    for _, case in usual[usual["rung"] == ""].groupby(CASE):
        best, *others = case[case["model"] <= _NEAR * case["model"].min()].sort_values("model").itertuples()
        pairs += [(other.miss - best.miss, case["weight"].sum() / len(others)) for other in others]
    differences, weights = zip(*pairs, strict=True)
    own = _deviation(pd.Series(differences), weights) / 2**0.5
    errors = {"shared": (whole**2 - own**2) ** 0.5, "own": own}
    errors["with_spills"] = _deviation(spilling["miss"], spilling["weight"]) / whole
    return {name: round(value, 3) for name, value in errors.items()}


def inside(gemms: pd.DataFrame) -> pd.Series:
    """Whether each row is within its 80% interval, whose width comes from the other GPUs' rows."""
    found = pd.Series(False, gemms.index)
    for name, own in gemms.groupby("gpu"):
        errors = errors_of(gemms[gemms["gpu"] != name])
        reach = _EDGE * np.hypot(errors["shared"], errors["own"]) * np.where(own["spills"], errors["with_spills"], 1)
        found[own.index] = own["miss"].abs() <= reach
    return found


def _of_a_case(rows: pd.DataFrame) -> pd.Series:
    """A row that is refused ranks last."""
    model = rows["model"].fillna(np.inf)
    ranked = rows["time_us"].to_numpy()[np.argsort(model.to_numpy(), kind="stable")]
    tau = np.nan_to_num(kendalltau(model.rank(), rows["time_us"]).statistic)
    return pd.Series(
        {"tau": tau, "error": rows["error"].mean(), "regret": ranked[:_SHORT_LIST].min() / ranked.min() - 1}
    )


def sweeps(gemms: pd.DataFrame) -> Table:
    """Medians over each sweep's cases. Ties are broken at random."""
    rows = gemms[gemms["rung"] == ""].sample(frac=1, random_state=0)
    scores = rows.groupby(CASE)[["time_us", "model", "error"]].apply(_of_a_case).groupby("series").median()
    lines = []
    for series, own in rows.groupby("series"):
        tau, error, regret = scores.loc[series]
        counts = f"{len(own):,}", own["gpu"].nunique()
        lines.append([series, *counts, f"{tau:.2f}", f"{error:.0%}", f"{regret:.0%}", f"{own['inside'].mean():.0%}"])
    headings = ["Sweep", "Rows", "GPUs", "Kendall's tau", "Mean error", "Best of the top five, over the true best"]
    return Table([*headings, "Inside the 80% interval"], lines)


def _of_ladders(name: str, rungs: pd.DataFrame, ladder: list[str], rung: str) -> list[Any]:
    """A rung whose idea the frame cannot express, such as assembly, counts in the times and not in the steps."""
    steps = rungs[rungs["tile_visible"] == "1"].merge(
        rungs, left_on=[*ladder, "parent"], right_on=[*ladder, rung], suffixes=("", "_parent")
    )
    real, model = steps["time_us_parent"] / steps["time_us"], steps["model_parent"] / steps["model"]
    is_right = (np.sign(np.log(real)) * np.log(model) > 0.01)[np.abs(np.log(real)) > np.log(_LARGE_STEP)]
    errors = rungs["error"].median(), rungs["error"].mean(), (model / real - 1).abs().fillna(1).median()
    right = f"{is_right.sum()} of {len(is_right)}"
    return [name, len(rungs), *(f"{error:.0%}" for error in errors), right, f"{rungs['inside'].mean():.0%}"]


def ladders(gemms: pd.DataFrame, others: pd.DataFrame) -> Table:
    lines = [_of_ladders("GEMM", gemms[gemms["rung"] != ""], ["series", "gpu"], "rung")]
    for op, name in {"attention": "Attention", "gemv": "GEMV", "row_sum": "Sums"}.items():
        lines.append(_of_ladders(f"{name}, never fitted", others[others["op"] == op], ["ladder", "gpu"], "label"))
    headings = ["Ladders", "Rungs", "Median error", "Mean error", "Median error of a step's speedup"]
    return Table([*headings, "Large steps that go the right way", "Inside the 80% interval"], lines)


def never_fitted(others: pd.DataFrame) -> pd.DataFrame:
    """With the shipped constants."""
    times = []
    for row in others.to_dict("records"):
        op, kernel, overrides = gpu_ladders.of_a_rung(row)
        explained = kb.explain(kb.plan(op, row["gpu"], kernel, kernel=kernel.name, **overrides))
        times.append((explained.seconds * 1e6, explained.low <= float(row["time_us"]) / 1e6 <= explained.high))
    table = others.assign(time_us=others["time_us"].astype(float))
    table[["model", "inside"]] = pd.DataFrame(times, others.index)
    return table.assign(error=(table["model"] / table["time_us"] - 1).abs())


def library(table: pd.DataFrame) -> tuple[float, pd.Series]:
    """The library's share of the matrix peak, and each row's error with that of the other GPUs."""
    is_large = (table["m"].astype(int) >= 512) & (table["time_us"].astype(float) >= 100)
    rows = table[(table["op"] == "gemm") & table["dtype"].isin(["f16", "bf16"]) & is_large]
    shares = []
    for row in rows.itertuples():
        op = MulMat(int(row.n), int(row.k), int(row.m), row.dtype, row.dtype, batch=(int(row.batch), 1))
        modelled = seconds_of(kb.plan(op, row.gpu, graph=row.timing == "graph"))
        shares.append(gpu.shipped_fit().constants.library_share * modelled / (float(row.time_us) / 1e6))
    wanted = pd.Series(shares, rows["gpu"])  # the share with which each row would be right
    by_gpu = wanted.groupby("gpu").median()
    blind = pd.Series({name: by_gpu.drop(name).median() for name in by_gpu.index})
    return float(f"{by_gpu.median():.4g}"), (wanted / blind[wanted.index] - 1).abs()


def drift(gemms: pd.DataFrame) -> pd.Series:
    """The fit sifts as `kb.tune` does. This is how far that is from `kb.explain`, on a sample of the rows."""
    rows = gemms.dropna(subset="model").sample(_COMPARED, random_state=0)
    explained = [kb.explain(gpu_timings.plan_of(row)).seconds * 1e6 for row in rows.to_dict("records")]
    return (rows["shipped"] / explained - 1).abs()


def _write_the_fit(constants: Constants, gemms: pd.DataFrame) -> None:
    architectures = gemms["gpu"].map(lambda name: catalogue.load_device(name).chip.architecture)
    table = {"measured": sorted({*architectures + " " + gemms["unit"]})}
    document = tomlkit.item(table | {"constants": constants._asdict(), "errors": errors_of(gemms)})
    document["measured"].multiline(True)
    files.write_texts({gpu.FOLDER / "fit.toml": _HEADING + tomlkit.dumps(document)})
    gpu.shipped_fit.cache_clear()


def _write_the_scores(tables: list[Table]) -> None:
    page = files.ROOT / "docs" / "accuracy.md"
    text = files.read_text(page)
    for table in tables:
        text = re.sub(rf"\| {table.header[0]} \|.*\n(\|.*\n)+", table.compact_markdown() + "\n", text)
    files.write_texts({page: text})


def main() -> None:
    parser = argparse.ArgumentParser(description=gpu_timings.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    names = "gemms", "streams", "other-ladders", "library"
    paths = [arguments.folder / f"{name}.csv" for name in names]
    if missing := [path.name for path in paths if not path.is_file()]:
        parser.error(f"{arguments.folder} lacks {', '.join(missing)}")
    gemms, streams, others, libraries = map(read, paths)

    both = pd.concat([gemms, streams.assign(series=gpu_fit.STREAMS)], ignore_index=True).fillna("")
    table, constants = left_out(both)
    gemms, streams = table[table["series"] != gpu_fit.STREAMS], table[table["series"] == gpu_fit.STREAMS]
    gemms = gemms.assign(inside=inside(gemms))
    share, of_the_library = library(libraries)
    constants = constants._replace(library_share=share)
    drifts = drift(gemms)
    if arguments.write:
        _write_the_fit(constants, gemms)
    figures = [
        (f"GEMMs inside their 80% interval, of {len(gemms):,}", f"{gemms['inside'].mean():.0%}"),
        (f"Plain loops, {len(streams):,} rows: mean error", f"{streams['error'].mean():.0%}"),
        (f"The stock 16-bit GEMM, {len(of_the_library):,} rows: median error", f"{of_the_library.median():.0%}"),
    ]
    tables = [sweeps(gemms), ladders(gemms, never_fitted(others)), Table(["Measure", "Figure"], figures)]
    print(constants, *(table.markdown() for table in tables), sep="\n\n")
    print(f"\nThe frame refuses {gemms['model'].isna().sum():,} rows.")
    print(f"On {_COMPARED} rows, the fit's quick trace differs from the whole one by a mean of {drifts.mean():.1%}.")
    if arguments.write:
        _write_the_scores(tables)
