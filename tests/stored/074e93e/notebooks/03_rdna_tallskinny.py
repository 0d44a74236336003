# %%
model = "qwen3.6-35b-a3b"  # a preset, or the path of a GGUF file
device = "gfx1151"  # a bundled device, or the path of a TOML file
tokens = 128  # the micro-batch that is walked through, checked and timed
ubatch = 512  # llama.cpp's largest micro-batch
rounds = 7  # of each timing on this machine
seed = 0  # for the operands

# %%
import numpy as np
import pandas as pd

import kernelbook as kb
from kernelbook.book import duration, explore, literal, plots, rdna, record, say, source, table

case = rdna.Case(model, device, tokens=tokens, ubatch=ubatch, seed=seed, rounds=rounds)
pr, TALL = rdna.Case(), rdna.TALL  # the pull request's own case, and the name of its shape
published, score = rdna.comparison(), rdna.scores().iloc[0]
SWEEP = sorted({*np.geomspace(8, 4096, 28).round().astype(int).tolist(), *published.index, 129, 256, 257, 1025})
pr_times, saved = rdna.op_times(pr, SWEEP), rdna.savings(pr, [1, 128, 4096])
PREFILL = 4096 / 1644  # seconds, from the published rate before the change

# %%
own = rdna.savings(case, [case.tokens]).iloc[0]
if (case.name, case.device) != (pr.name, pr.device):
    say(f"""
    > **In {literal(case.name)} on {literal(case.device.name)}, {own.calls:.0f} calls of a {case.tokens}-token prompt
    > move to the new kernel,** and save a modelled {duration(own.saved)}. No measurement tests that.
    """)
plateau = kb.explain(pr.plan(TALL, 4096))
say(f"""
> **Published:** {published.speedup[128]:.1f}x the library's speed at 128 tokens, and {published.speedup[4096]:.1f}x at
> 4,096. A whole model gains about 1.4% on a prompt of 128 tokens, 0.5% on one of 4,096, and nothing in decode.
>
> **Most of the gain is a fixed cost that the library pays and this kernel does not.** With many tokens, DRAM is not its
> limit at all: the activations come from cache. Our cost model blames L2, from which every tile of tokens reads the
> whole weight again.
>
> **The model gains little because the op is small:** {saved.calls[128]} calls in a micro-batch, which save a modelled
> {duration(saved.saved[128])}. On a long prompt, that is less than the published runs vary by.
>
> **The cost model would let it take more shapes:** 16 to 64 rows, with a `k` from 1,024 to 2,048. A much longer `k`
> can lose.
>
> **How far to trust this:** on published cells left out of its fit, the cost model is off by {score.mean_error:.1%} on
> average (a straight line: {score.naive_error:.1%}). The library is a black box, measured on this one shape.

Every time is **published** (measured on the GPU by others), **modelled**, or **measured here** (on the CPU that ran
this notebook). This run has the shapes of {literal(case.name)}. {literal(case.origin, code=False)}
""")

# %%
figures = rdna.figures(case)
levels = {"L1": "l1", "L2": "l2", "Infinity Cache": "infinity", "DRAM": "dram"}
bandwidths = {name: 1 / figures.cost[f"{level}_bandwidth"] for name, level in levels.items()}
rows = {
    name: figures.loc[f"{level}_size"].to_dict() | {"rate": bandwidths[name] / 1e9} for name, level in levels.items()
}
table(
    pd.DataFrame(rows).T.assign(known=[figures.status[f"{level}_bandwidth"] for level in levels.values()]),
    {"Level": "{index}", "Size": "{value:g} {unit}", "GB/s": "{rate:,.0f}", "The rate is": "{known}"},
)
say(f"""
`kernelbook devices gfx1151` prints every figure with its source. The cost model fits {score.fitted} of them to the pull
request's table: the two rates above, DRAM's latency, the launch, and a fixed cost and a rate for the library.

## A count by hand

The pull request calls the tokens M and the weight's rows N. We say `tokens`, `rows` and `k`. These are the model's f32
matrices, and where each goes. In Qwen3.6, 30 of the 40 layers have linear attention, and each of those makes two
numbers for each of its 32 heads: a decay and a step size.
""")
counted = pd.DataFrame(
    [
        (name, len(same), *(case.plan(name, case.tokens, variant).kernel for variant in ("before", "after")))
        for name, same in case.matrices.items()
    ],
    columns=["name", "count", "before", "after"],
)
table(counted, {"f32 matrices": "{name}", "Count": "{count}", f"At {case.tokens} tokens": "{before} → {after}"})

# %%
op = case.op(TALL, case.tokens)
floors = op.bytes * figures.cost.dram_bandwidth, op.flops * figures.cost.peak_rate
print(f"{op.bytes:,} B and {op.flops:,} FLOP: floors of {duration(floors[0])} and {duration(floors[1])}")

# %%
say(f"""
Each activation meets only 32 rows, so however many tokens there are, the product does at most 16 operations for each
byte. It should be bound by memory, and take microseconds. The library takes about {duration(published.before[64])} for
anything up to 128 tokens. We do not know which of its kernels runs. A likely reason is that a GEMM gives
each block one tile of the result, and a result of 128 × 32 is so few tiles that most of the GPU has none.
""")

# %%
source(rdna.SOURCES["dispatch"])

# %%
launches = rdna.launches(case, [128, 256, 1024, 4096])
table(
    launches,
    {"Tokens": lambda row: "above 1,024" if row["tokens"] > 1024 else f"up to {row['tokens']:,}"}
    | {"In a tile": "{tile_tokens}", "Loads ahead": "{depth}", "Blocks": "{grid}"}
    | {"LDS": lambda row: f"{row['lds_bytes'] // 1024} KiB" + ", double-buffered" * row["double_buffered"]}
    | {"Blocks that fit in a WGP": "{room}"},
)

# %%
source(rdna.SOURCES["loop"])

# %%
shown = {}
for n in (128, 2048):
    result = kb.explain(case.plan(TALL, n))
    steps = result.timeline[~result.timeline.engine.str.startswith("in flight")]
    assert abs(steps.end.max() / result.seconds - 1) < 0.03
    shown[f"{n:,} tokens: {duration(result.seconds)} in all"] = steps[steps.end < 16e-6]
plots.timeline(shown)

# %%
tree = rdna.lane_states()
assert tree.iloc[-1][[0, 16]].tolist() == [32, 32]
plots.lanes(
    {"The DPP tree": tree, "The usual butterfly, which the kernel keeps for other GPUs": rdna.lane_states(True)}
)

# %%
checked = rdna.check(case, sorted({8, 64, 128, 512, 2048, 4096, 9, 131, 1027, case.tokens}))
assert checked.error.max() < 1e-5
assert checked.findings.sum() == 0

# %%
say(f"""
The largest difference from float64 is {checked.error.max():.1e} of the largest output (measured here), and the checker
finds no access that a barrier leaves unordered. Here is what happens without the barrier after a tile is staged.
""")
record("measured", errors=checked)

# %%
broken = pr.plan(TALL, 16, wait_staged=False)
print(np.asarray(kb.run(broken, pr.weight(TALL), pr.activation(TALL, 16)))[0, :4])
print(broken.check()[0].message)


# %%
def run(times: pd.DataFrame, column: str, traffic: str = "bytes") -> pd.DataFrame:
    return pd.DataFrame({"flops": times.flops, "bytes": times[traffic], "seconds": times[column]})


pr_figures = rdna.figures(pr)
ceilings = {name: 1 / pr_figures.cost[f"{level}_bandwidth"] for name, level in levels.items()}
runs = {
    "the new kernel, published": run(published, "after"),
    "the new kernel, modelled": run(pr_times, "after"),
    "the library, published": run(published, "before"),
    "the library, modelled": run(pr_times, "before"),
    "the new kernel, by the bytes that it rereads, from published times": run(
        published.join(pr_times.reread), "after", "reread"
    ),
}
plots.level_roofline(1 / pr_figures.cost.peak_rate, ceilings, runs)

# %%
hot, cold = pr_times.loc[2048], rdna.op_times(pr, [2048], hot_activations=False).iloc[0]
full = hot.bytes * pr_figures.cost.dram_bandwidth
assert hot.after < full < cold.after
say(f"""
*The blue and red points count each operand once, as the pull request seems to. The green ones are the blue ones again,
placed by the bytes that the tiles load.* The last blue points lie just above the DRAM ceiling. That breaks no law: the
benchmark keeps the activations hot, so up to 32 MiB of them come from the Infinity Cache, and only the small
weight is cold. In a model, the op before has just written them, which comes to the same. With cold activations, the
cost model gives {full / cold.after:.0%} at 2,048 tokens, and not {full / hot.after:.0%}.

So it is chance that the curve levels off near 100%. The Infinity Cache could feed it three times as fast. But the
tiles reread the weight at {hot.reread / published.after[2048] / 1e12:.1f} TB/s, and the green points lie close under
L2's ceiling. We fitted that ceiling, so this is a likely cause and no proof: nobody has published a profile.
""")

# %%
plots.op_speedup(pr_times, published)

# %%
say("""
*Lines come from the fit to every cell, and only the hollow circles test the model. The line jumps where the blocks
need one more tile each.*
""")
table(
    published,
    {"Tokens": "{tokens:,}", "Share (published)": "{before_percent:.0f}% → {after_percent:.0f}%"}
    | {"As times": lambda row: f"{duration(row['before'])} → {duration(row['after'])}"}
    | {"Modelled, left out": lambda row: f"{duration(row['before_left_out'])} → {duration(row['after_left_out'])}"}
    | {"Speedup (published)": "{speedup:.1f}x", "Speedup (modelled, left out)": "{speedup_left_out:.1f}x"},
)

# %%
short = saved.calls[128] * 34e-6 / 0.016  # a pass in which 34 us for each call is 1.6% of the time
steps = pd.DataFrame(
    {"pass": [np.nan, short, PREFILL], "published": ["none", "about 1.4%", "about 0.5%"]}, saved.index
).join(saved)
steps["gain"] = (steps.saved / (steps["pass"] - steps.saved)).fillna(0)
table(
    steps,
    {"Prompt (1 is decode)": "{tokens:,}", "Calls that move": "{calls}"}
    | {"Saved (modelled)": lambda row: duration(row["saved"]) if row["calls"] else "nothing"}
    | {"Of (from published figures)": lambda row: duration(row["pass"]) if row["calls"] else ""}
    | {"Gain (modelled)": "{gain:.1%}", "Gain (published)": "{published}"},
)
spread = (20 + 33) / 2
needed = 2 * (1.96 * spread / (1644 * steps.gain[4096])) ** 2
say(f"""
A prompt of 4,096 tokens is eight micro-batches of 512, so it never sees the bottom rows of the table. Decode stays on
the vector kernel. The published rates at 4,096 tokens are 1,644 and 1,652 tokens/s, and runs vary by 20 to 33, which is
{20 / 1644:.1%} to {33 / 1644:.1%}. To tell a gain of {steps.gain[4096]:.1%} from that would take about
{round(needed, -1):.0f} runs of each build. The author, too, calls that gain within the noise. The op's own timings are
the better evidence.

### Figures that do not agree

Three of the pull request's figures are hard to square with its table. None of them changes its conclusion.

- **"About 600" calls in a pass.** The architecture gives {saved.calls[128]}. With 600 calls of 34 us at 1.6% of the
  time, 128 tokens would take {600 * 34e-6 / 0.016:.2f} s, or {128 / (600 * 34e-6 / 0.016):.0f} tokens/s. With
  {saved.calls[128]} they take {duration(short)}, which fits the other rates. The count probably covers ten passes.
- **From 34 us to 8 us.** At 128 tokens the table gives {duration(published.after[128])} for the kernel, but
  {duration(published.before[128])} for the library. The library takes 34 us near
  {round(np.interp(34e-6, published.before.loc[128:], published.index[2:]), -1):.0f} tokens, where the kernel takes
  about twice 8. The 34 us is said to be of hipBLAS and the table of hipBLASLt, which may explain it. With 34 us, the
  gain at 128 tokens comes to {saved.calls[128] * (34e-6 - published.after[128]) / short:.1%}.
- **"2x-4x" across the range.** The table gives {published.speedup[8]:.1f}x to {published.speedup[512]:.1f}x up to 512
  tokens, which is all that the usual micro-batch reaches, and {published.speedup[4096]:.1f}x from 2,048.
""")

# %%
wider = rdna.widening(case, [8, 16, 32, 64, 128, 256], [256, 512, 1024, 2048, 4096, 8192], [32, 128, 512])
MARGIN = 1 + score.mean_error
verdict = pd.Series(np.select([wider.generous > MARGIN, wider.measured > MARGIN], [0, 1], 2), wider.index)
prompts = wider.index.unique("tokens")
plots.verdicts(
    {f"{n} tokens": verdict[n].unstack() for n in prompts},
    ["faster than either library", "only than the measured one", "no faster"],
    {f"{n} tokens": wider.generous[n].unstack().map("{:.1f}".format, na_action="ignore").fillna("") for n in prompts},
)

# %%
safe = rdna.widening(pr, [16, 32, 64], [1024, 2048], prompts)
assert safe.generous.min() > 1
assert rdna.widening(pr, [32], [8192], [128, 512]).measured.max() < 1
others = []
for name in case.matrices:
    if case.plan(name, case.tokens, any_shape=True).kernel == "tall-skinny":
        op = case.op(name, case.tokens)
        gain = rdna.widening(case, [op.rows], [op.k], [op.tokens]).iloc[0]
        others.append(f"{name}, {gain.measured:.1f}x or {gain.generous:.1f}x")
say(f"""
*Each number is the modelled speedup over the generous library. A colour counts a gain only if it is larger than the
cost model's mean error.* On the bundled GPU, the kernel wins against both for 16 to 64 rows with a `k` of 1,024 or
2,048. With more rows it rereads more weight for each token. With a longer `k`, fewer tokens fit in LDS, and fewer
blocks in a WGP.

For this model's f32 matrices at {case.tokens} tokens, against the measured library or the generous one:
{"; ".join(others) or "none that the kernel could take"}.

### What we would ask in review

The change can go in as it is. Its figures for the calls and for the range should be corrected. Then time the library on
a few other shapes before widening the predicate.
""")

# %%
timed, machine = rdna.timings(case)
plots.timings(timed)

# %%
runs = {f"{name}, measured here": own.droplevel("contender") for name, own in timed.groupby("contender", sort=False)}
plots.level_roofline(machine["peak"], {"a plain read of 32 MiB": machine["bandwidth"]}, runs, marked=False)

# %%
ours, best = timed.seconds[:, "kernelbook"], timed[timed.peer].seconds.groupby("tokens").min()
ratios = " and ".join(f"{best[n] / ours[n]:.2f}x at {n:,} tokens" for n in ours.index)
say(f"""
*Measured here: medians and quartiles of {rounds} alternating rounds, each result checked first. In the roofline, the
left points have fewer tokens. The ceilings are this CPU's own, measured in the same run. These are not the Radeon's
times.* Against the fastest library, the tuned kernel is {ratios}. On a CPU this shape is bound by arithmetic or close
to it, and the kernel reaches {timed.flops[4096, "kernelbook"] / ours[4096] / machine["peak"]:.0%} of the peak.

`kb.mul_mat(w, x, implementation="gpu")` has this pull request's design in Pallas, for NVIDIA cards. It is tested in
Pallas's interpreter, and has not yet run on a GPU.
""")
record("measured", timings=timed, **machine)

# %%
error = published.after / published.after_left_out - 1
say(f"""
Over the {score.cells} cells, the left-out error is {score.mean_error:.1%} on average and {score.worst_error:.1%} at
worst. A straight line for each kernel is off by {score.naive_error:.1%}, and a plain roofline by
{score.roofline_error:.0%}.

- **Half of the cells are a straight line in the model too.** The library is just a fixed cost and a rate.
- **The times are inferred.** The table gives whole percentages of bytes that it does not define. Rounding alone is
  worth 10% in its smallest cell.
- **One rule was chosen with the table in view:** that blocks share the weight in L1 during their first tile, and read
  it from L2 after that. No single bandwidth fits both 128 tokens and 4,096.
- **It has jumps that the table does not show.** It is {-error[1024]:.0%} too slow at 1,024 tokens, where 64 blocks
  load the 20 WGPs unevenly, and {error[4096]:.0%} too fast at 4,096.
- **The vector kernel is not tested at all.** No time of it was published.
""")
assert error[1024] < 0 < error[4096]


# %%
def one_call(tokens: int = case.tokens, loads_ahead: int = 2) -> object:
    plans = {"before": case.plan(TALL, tokens, "before"), "after": case.plan(TALL, tokens, depth=loads_ahead)}
    return plots.explained({variant: kb.explain(plan) for variant, plan in plans.items()})


explore(one_call, tokens=[1, 8, 16, 64, 128, 256, 512, 1024, 2048, 4096], loads_ahead=[0, 1, 2, 3])

# %%
kb.explain(kb.plan(case.op(TALL, 4096), device, kernel="tall-skinny", tile_tokens=8, double_buffered=False))

# %%
record("published", times=published[["before", "after", "speedup", "before_percent", "after_percent"]])
record("modelled", op_times=rdna.op_times(case, SWEEP), savings=rdna.savings(case, [1, case.tokens, 4096]))
record("modelled", widening=wider, left_out=published.filter(like="left_out"), scores=rdna.scores())
