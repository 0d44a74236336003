# %%
model = "gemma-4-e2b"  # a preset, a GGUF file, or a config.json or its folder
device = "s26+"  # a bundled device, host, or the path of a TOML file
quant = ""  # a mix of llama-quantize, such as Q4_K_M; empty keeps the model's own types
n_prompt = 512
n_gen = 128
depth = 0  # tokens that are already cached
ubatch = 512  # llama.cpp's largest micro-batch
kv_type = "f16"  # of the KV cache
variant = "after"  # before or after the pull request of the device's design
log = ""  # llama-bench's output for this model on this device, to calibrate to first
seed = 0  # picks the rows that the example of calibration fits

# %%
import random

import pandas as pd

import kernelbook as kb
from kernelbook.book import explore, literal, plots, record, runs, say, table

if not (n_prompt and n_gen):
    raise kb.InputError("this notebook needs both phases: n_prompt and n_gen must be at least 1")
calibration = kb.calibrate(log, model, device, quant or None, variant=variant) if log else None
settings = {"model": model, "device": calibration.device if log else device, "quant": quant or None, "variant": variant}
settings |= {"n_prompt": n_prompt, "n_gen": n_gen, "depth": depth, "ubatch": ubatch, "kv_type": kv_type}
estimate = kb.estimate(**settings)
prefill, decode = estimate
scores = runs.whole_model_scores()

# %%
limits = [f"{literal(r.ops[0]['op'])} ({r.ops[0]['share']:.0%}, limited by `{r.ops[0]['bound']}`)" for r in estimate]
trust = "No measurement of this device tests such weights in both phases, so the truth may lie outside the intervals."
if log:
    trust = f"The device is calibrated to your log. Left out, its rows are {calibration.mean_error:.0%} off on average."
elif prefill.validated and decode.validated:
    trust = "The device was fitted to published rates with such weights. The intervals allow for its left-out errors."
say(f"""
> **{literal(estimate.model)} on {literal(estimate.device)} is modelled at {prefill.tokens_per_s:,.0f} tokens/s in
> {prefill.test}, and {decode.tokens_per_s:,.1f} in {decode.test}.** The 80% intervals are {prefill.low:,.0f} to
> {prefill.high:,.0f}, and {decode.low:,.1f} to {decode.high:,.1f}.
>
> **The largest part** of prefill is {limits[0]}. That of decode is {limits[1]}.
>
> **How far to trust this:** {trust}

Every time and rate is **published** (measured on a device by others), **modelled**, or **measured** (by llama-bench,
for the example of calibration).

{" ".join(literal(note, code=False) for note in [*estimate.notes, *(calibration.notes if log else ())])}
""")

# %%
peak, bandwidth = runs.peaks(settings["device"])
read, done = sum(op["bytes"] for op in decode.ops) / n_gen, sum(op["flops"] for op in prefill.ops) / n_prompt
assert all(rate.tokens_per_s <= rate.roofline_tokens_per_s for rate in estimate)
say(f"""
- **Decode** moves {read / 1e9:.3g} GB for each token. At {bandwidth / 1e9:,.0f} GB/s, that is {bandwidth / read:,.0f}
tokens/s.
- **Prefill** does {done / 1e9:.3g} GFLOP for each token. At {peak / 1e12:.3g} TFLOP/s, that is {peak / done:,.0f}
tokens/s.

The cost model gives {decode.tokens_per_s * read / bandwidth:.0%} and {prefill.tokens_per_s * done / peak:.0%} of those.
The rest of this notebook is about the difference.
""")

# %%
plots.breakdown(estimate)

# %%
say(f"""
*Beside each bar is the figure that limits it. Pale bars are ops that no design models:* {prefill.fallback_share:.0%} of
prefill, and {decode.fallback_share:.0%} of decode. Matrices of one shape share a bar. `kernelbook devices` prints every
figure with its source.

## The roofline
""")

# %%
phases = {}
for rate in estimate:
    ops = pd.DataFrame(rate.ops).query("flops > 0")
    phases[rate.test] = ops.assign(label=ops.op.where(ops.share == ops.share.max()))
plots.points((peak, bandwidth), phases, "modelled")

# %%
DEPTHS = sorted({0, 1024, 4096, 8192, 16384, 32768, depth})
deep = pd.DataFrame(kb.estimate(**settings | {"depth": DEPTHS}).as_json()).set_index(["kind", "depth"])
names = {"tokens_per_s": "modelled", "low": "modelled_low", "high": "modelled_high"}
panels = {rate.test.split()[0]: deep.loc[rate.kind, list(names)].rename(columns=names) for rate in estimate}
plots.curves(panels, "tokens already cached", "tokens/s")

# %%
kept, last = deep.tokens_per_s[:, DEPTHS[-1]] / deep.tokens_per_s[:, 0], deep.memory["tg", DEPTHS[-1]]
assert kept.max() <= 1
say(f"""
*Bands are 80% intervals.* After {DEPTHS[-1]:,} tokens, prefill keeps {kept.pp:.0%} of its rate and decode
{kept.tg:.0%}. Only attention grows, and in a layer with a sliding window it stops growing at the window. The run then
needs about {last["needed"] / 2**30:.3g} GiB, of which the cache is {last["cache"] / 2**30:.2g}. The device has
{last["present"] / 2**30:.3g} GiB{", **which is too little**" * (last["needed"] > last["present"])}.

## What would help?

A change is worth no more than the share of the time that it touches. Here are twice the DRAM bandwidth, twice the
arithmetic, and each phase's slowest op made twice as fast.
""")

# %%
ideas = {"twice the bandwidth": {"dram_bandwidth": "2x"}}
ideas["twice the arithmetic"] = {name: "2x" for name in ("peak_rate", "matrix_rate") if name in estimate.figures}
if "vtcm_size" in estimate.figures:
    ideas["twice the VTCM"] = {"vtcm_size": "2x"}
for slowest in (rate.ops[0]["op"] for rate in estimate):
    ideas[f"{slowest} twice as fast"] = {"faster": {slowest.split(", ")[0]: 2}}  # one shape goes together
rows = [(f"{r.test}: {idea}", *r.speedup) for idea, change in ideas.items() for r in estimate.what_if(**change)]
gains = pd.DataFrame(sorted(rows), columns=["label", "speedup", "low", "high"])
plots.intervals(gains, "modelled")

# %%
best = gains.loc[gains.speedup.idxmax()]
say(f"""
*Lines are 80% intervals. The rates that software reaches are taken to keep their share of a peak that changes.* The
largest gain here is {best.speedup:.2f}x, for {literal(best.label)}. More of a resource can even lose, if the
backend's solver then makes a worse choice. A sweep shows where a figure stops mattering.
""")

# %%
now = estimate.figures["dram_bandwidth"]
swept = estimate.sweep("dram_bandwidth", [now.value * 2 ** (n / 4) for n in range(-8, 13)])
plots.curves(
    {test: swept[[test]].set_axis(["modelled"], axis=1) for test in swept},
    f"DRAM's peak, {now.unit}",
    "tokens/s",
    log_x=True,
)

# %%
logged, small, xeon = kb.read(runs.sample("smollm2.md")), runs.sample("smollm2.json"), runs.sample("xeon.toml")
tests, chosen = list(dict.fromkeys(row.test for row in logged)), []
for kind in ("pp", "tg"):
    own = [test for test in tests if test.kind == kind]
    chosen += random.Random(seed).sample(own, (len(own) + 1) // 2)
example = kb.calibrate(logged.where(lambda row: row.test in chosen), small, xeon)

# %%
rows = []
for test in tests:
    measured = pd.Series([row.tokens_per_s for row in logged if row.test == test])
    old, new = (
        kb.estimate(small, d, "Q8_0", test.n_prompt, test.n_gen, test.depth)[0].tokens_per_s
        for d in (xeon, example.device)
    )
    rows.append((str(test), test in chosen, measured.mean(), measured.std() / measured.mean(), old, new))
held = pd.DataFrame(rows, columns=["test", "fitted", "measured", "spread", "old", "new"]).query("not fitted")
table(
    held,
    {"Test, not fitted": "{test}", "Tokens/s (measured)": "{measured:.1f} ± {spread:.0%}"}
    | {"From the peaks alone (modelled)": "{old:.1f}", "Calibrated (modelled)": "{new:.1f}"},
)
errors = held[["old", "new"]].div(held.measured, axis=0).sub(1).abs().mean()
say(f"""
*The ± is the spread between runs.* Calibration takes the mean error on these from {errors.old:.0%} to {errors.new:.0%}.
It also says what the log could not settle: {", ".join(f"`{name}`" for name in example.undetermined)}. Those stay in
doubt, so an estimate that leans on them gets a wide interval.

## Where the model is wrong

For each published rate of a whole model, we fit the device without it and predict it. On gfx1151 and Hexagon, every
row of that model is left out, so this is the error to expect for a model that we have never seen.
""")

# %%
plots.agreement(runs.whole_model_cells())

# %%
say("*A point above the line is too optimistic.*")
table(
    scores,
    {"Study": "{study}", "Rates": "{cells}", "Mean error": "{mean_error:.1%}", "Worst": "{worst_error:.0%}"}
    | {"A scaled roofline": "{naive_error:.0%}", "Inside the 80% interval": "{coverage:.0%}"},
)
cells = runs.whole_model_cells().query("study != 'hexagon-lfm2'")
by_phase = (cells.left_out / cells.published - 1).abs().groupby(cells.test).mean()
assert by_phase.tg < by_phase.pp
say(f"""
- **Decode is easier than prefill:** {by_phase.tg:.0%} against {by_phase.pp:.0%}, without LFM2. Bytes are counted
  exactly, but a matrix kernel's rate depends on its shape in ways that we do not model.
- **A mechanism that only one model has cannot be learnt from the others.** Only one model has long contexts on
  gfx1151, and only one has linear attention on Hexagon. The shipped devices have seen both.
- **Other builds differ.** LFM2's rates are from another phone and build. Its own op timings account for only about
  half of its time in decode, and we cannot say where the rest went.
- **Experts are routed evenly,** phones never get hot, and nothing is left to the CPU for lack of memory.
- **Nothing validates a whole model on the two NPUs,** or on a device that has only peaks.
""")


# %%
def elsewhere(device: str = "this one", depth: int = depth) -> object:
    return plots.breakdown(
        kb.estimate(**settings | {"depth": depth} | ({} if device == "this one" else {"device": device}))
    )


explore(
    elsewhere, device=["this one", "s24u", "s25+", "x2-elite", "gfx1151", "npu2"], depth=[0, 1024, 4096, 16384, 65536]
)

# %%
record("modelled", rates=estimate.as_json(), depths=deep[list(names)], what_ifs=gains, sweep=swept, scores=scores)
record("modelled", calibration=calibration.as_json() if log else None, example=held[["test", "old", "new"]])
record("measured", example=held[["test", "measured", "spread"]])
