# %%
model = "gpt-oss-20b"  # a preset, or the path of a GGUF file
device = "gfx1151"  # a bundled device, or the path of a TOML file
rows = 32  # of the op's weight
k = 2880
tokens = 32
seed = 0  # for the operands

# %%
import numpy as np
import pandas as pd

import kernelbook as kb
from kernelbook.book import duration, literal, plots, record, say, study, table
from kernelbook.design import Buffer, Engine, Kernel, ceil_div, verify

op = f"MUL_MAT(m={rows},n={tokens},k={k})"
random = np.random.default_rng(seed)
w = random.standard_normal((rows, k), np.float32)
x = random.standard_normal((tokens, k), np.float32)
expected = x.astype(np.float64) @ w.T

plans = {"stock": kb.plan(op, device)}
kb.explain(plans["stock"])


# %%
def judge(label, plan):
    if plan.refused:  # the plan would be the device's own
        raise kb.InputError(f"the {label} kernel does not take this op: {plan.refused[0][1]}")
    plans[label] = plan
    error = np.abs(kb.run(plan, w, x) - expected).max() / np.abs(expected).max()
    findings = sorted({finding.rule for finding in plan.check()})
    print(f"result: {'right' if error < 1e-3 else 'WRONG'}; checker: {', '.join(findings) or 'passes'}")
    if findings:
        print(f"{duration(kb.explain(plan).seconds)}, but a wrong plan has no speedup")
        return
    gain = kb.speedup(plans["stock"], plan)
    print(f"{duration(kb.explain(plan).seconds)}: {gain.value:.2f}x the stock ({gain.low:.2f} to {gain.high:.2f})")


# %%
class Naive(Kernel):
    def blocks(self):
        return self.op.tokens

    def body(self, block, w, x, y):
        token = block.index
        core = Engine(block, "core")
        core.compute(lambda w, x: w @ x, w, x[token], into=y[token])


judge("naive", kb.plan(op, device, Naive))

# %%
ROWS = 32  # of the weight, in a tile


def tile(number, size):
    return slice(number * size, (number + 1) * size)


def multiply(sums, w, x):
    return sums + x @ w.T


class Tiled(Kernel):
    tile_tokens: int = 4
    tile_k: int = 128
    depth: int = 1

    def blocks(self):
        return ceil_div(self.op.tokens, self.tile_tokens), ceil_div(self.op.rows, ROWS)

    def layout(self):
        return [
            Buffer("w", (ROWS, self.tile_k), copies=self.depth),
            Buffer("x", (self.tile_tokens, self.tile_k), copies=self.depth),
            Buffer("sums", (self.tile_tokens, ROWS)),
        ]

    def body(self, block, w, x, y):
        w, x, y = w.masked(), x.masked(), y.masked()
        tokens, rows = tile(block.index[0], self.tile_tokens), tile(block.index[1], ROWS)
        w_tile, x_tile, sums = block.ring("w").next(), block.ring("x").next(), block.buffer("sums")
        core = Engine(block, "core")
        core.fill(sums, 0)
        for turn in block.rounds(ceil_div(self.op.k, self.tile_k)):
            core.copy(w[rows, tile(turn, self.tile_k)], into=w_tile)
            core.copy(x[tokens, tile(turn, self.tile_k)], into=x_tile)
            core.compute(multiply, sums, w_tile, x_tile, into=sums)
        core.copy(sums, into=y[tokens, rows])


judge("tiled", kb.plan(op, device, Tiled))


# %%
class Hasty(Tiled):
    depth = 2

    def body(self, block, w, x, y):
        w, x, y = w.masked(), x.masked(), y.masked()
        tokens, rows = tile(block.index[0], self.tile_tokens), tile(block.index[1], ROWS)
        w_ring, x_ring, sums = block.ring("w"), block.ring("x"), block.buffer("sums")
        dma, core = Engine(block, "DMA"), Engine(block, "core")
        core.fill(sums, 0)
        for turn in block.rounds(ceil_div(self.op.k, self.tile_k)):
            w_tile, x_tile = w_ring.next(), x_ring.next()
            dma.copy(w[rows, tile(turn, self.tile_k)], into=w_tile)
            loaded = dma.copy(x[tokens, tile(turn, self.tile_k)], into=x_tile)
            core.wait(loaded)
            core.compute(multiply, sums, w_tile, x_tile, into=sums)
        core.copy(sums, into=y[tokens, rows])


judge("a missing wait", kb.plan(op, device, Hasty))

# %%
for finding in plans.pop("a missing wait").check()[:1]:
    print(finding.message)


# %%
class SplitK(Kernel):
    tile_tokens: int = 4
    tile_k: int = 128
    depth: int = 2
    splits: int = 1

    def refusal(self):
        if self.op.weight_type != "f32":
            return "it takes f32 weights"

    def blocks(self):
        return ceil_div(self.op.tokens, self.tile_tokens), ceil_div(self.op.rows, ROWS), self.splits

    def layout(self):
        return [
            Buffer("w", (ROWS, self.tile_k), copies=self.depth),
            Buffer("x", (self.tile_tokens, self.tile_k), copies=self.depth),
            Buffer("sums", (self.tile_tokens, ROWS)),
        ]

    def body(self, block, w, x, y):
        w, x, y = w.masked(), x.masked(), y.masked()
        tokens, rows, split = tile(block.index[0], self.tile_tokens), tile(block.index[1], ROWS), block.index[2]
        w_ring, x_ring, sums = block.ring("w"), block.ring("x"), block.buffer("sums")
        dma, core = Engine(block, "DMA"), Engine(block, "core")
        turns = ceil_div(self.op.k, self.splits * self.tile_k)
        core.fill(sums, 0)
        for turn in block.rounds(turns):
            k = tile(split * turns + turn, self.tile_k)
            w_tile, x_tile = w_ring.next(), x_ring.next()
            dma.wait(w_ring.released)
            dma.copy(w[rows, k], into=w_tile)
            core.wait(dma.copy(x[tokens, k], into=x_tile))
            w_ring.release(core.compute(multiply, sums, w_tile, x_tile, into=sums))
        if self.splits > 1:
            core.reduce(sums, into=y[tokens, rows])
        else:
            core.copy(sums, into=y[tokens, rows])


judge("double-buffered", kb.plan(op, device, SplitK))
judge("split-K", kb.plan(op, device, SplitK, splits=4))

# %%
plots.timeline({label: plans[label] for label in ("tiled", "double-buffered", "split-K")})

# %%
verification = verify(SplitK, device, splits=3)
table(pd.DataFrame(verification), {"Op": "{op}", "Failures": lambda trial: "; ".join(trial["failures"]) or "none"})

# %%
ranking = kb.tune(
    op, device, SplitK, tile_tokens=[1, 2, 4, 8], tile_k=[64, 128, 256], depth=[2, 3, 4, 6], splits=[1, 2, 4, 8]
)
ranking

# %%
judge("tuned", ranking.best)
plans = {label: plan for label, plan in plans.items() if not plan.check()}  # a wrong plan has no speedup
plots.speedup(plans)

# %%
plots.roofline(plans)

# %%
best = kb.explain(ranking.best)
on_splitting = "is among its choices" if ranking.best.splits > 1 else "does not pay here"
split_seconds = ranking.seconds[ranking.splits > 1].min()
if ranking.best.splits == 1 and split_seconds > 0:
    on_splitting += f": the best plan with it takes {duration(split_seconds)}"
say(f"""
*All the plans do the same arithmetic on the same bytes, so they lie on one vertical line.* The tuned plan takes
{duration(best.seconds)}, where the roofline allows {duration(best.roofline_seconds)}. It spends
{best.shares[best.bound]:.0%} of its time on `{best.bound}`. Splitting `k` {on_splitting}.

## What it is worth to a model

A design of your own lies over the device's. `kb.estimate` gives it every op that it takes, leaves the rest as they are,
and compares the two. We fix the tuned sizes in a subclass, and leave decode to the stock kernel.
""")

# %%
tuned = ranking.best.choices()


class Router(SplitK):
    tile_tokens = tuned["tile_tokens"]
    tile_k = tuned["tile_k"]
    depth = tuned["depth"]
    splits = tuned["splits"]

    def refusal(self):
        return "it is for more than 8 tokens" if self.op.tokens <= 8 else super().refusal()


estimate = kb.estimate(model, device, n_prompt=[tokens, 512], design=Router)
gains = pd.DataFrame([(rate.test, rate.tokens_per_s, *rate.speedup) for rate in estimate])
gains.columns = ["test", "tokens_per_s", "speedup", "low", "high"]
table(gains, {"Test": "{test}", "t/s": "{tokens_per_s:,.1f}", "Speedup": "{speedup:.3f}x ({low:.3f} to {high:.3f})"})
print(estimate.notes[0])

# %%
published = study("rdna").before_and_after("tokens")["after"]
modelled = {
    n: kb.tune(f"MUL_MAT(m=32,n={n},k=2048)", "gfx1151", SplitK, tile_tokens=[2, 4, 8], depth=[2, 4]).seconds[0]
    for n in published.index
}
against = pd.DataFrame({"published": published, "modelled": pd.Series(modelled)}).rename_axis("tokens")
against["ratio"] = against.modelled / against.published
table(
    against,
    {
        "Tokens": "{tokens:,}",
        "The pull request's kernel (published)": lambda row: duration(row["published"]),
        "Ours (modelled)": lambda row: duration(row["modelled"]),
        "Ratio": "{ratio:.2f}",
    },
)
say(f"""
Ours comes out at {against.ratio.min():.2f} to {against.ratio.max():.2f} times the published time. That is no test of
accuracy: the kernels differ, and the launch, the latency and L2's bandwidth were fitted to these very rows. It shows
how far apart a generic plan and a real kernel of the same idea can be. Some causes are known:

- Generic engines read every operand cold, from DRAM. In that benchmark the activations were already in cache.
- Arithmetic runs at an assumed share of the peak, whatever the function. Registers, bank conflicts and the compiler
  are not modelled. `kb.explain` says how much of a plan's time rests on such defaults.
- The blocks on a worker move in step, so one block's loads never overlap another's arithmetic.

## The answer
""")

# %%
gain = kb.speedup(plans["stock"], ranking.best)
holds = "holds" if ranking.holds else "does not hold"
most = gains.loc[gains.speedup.idxmax()]
say(f"""
> **A kernel of 40 lines is a modelled {gain.value:.1f}x ({gain.low:.1f} to {gain.high:.1f}) the stock
> `{plans["stock"].kernel}` kernel** on {literal(device)}, for {rows} × {k:,} f32 weights and {tokens} tokens. Its best
> sizes are {", ".join(f"`{name}={value}`" for name, value in tuned.items())}, and that choice {holds} across the
> device's uncertainty.
>
> **{literal(estimate.model, code=False)} gains a modelled {most.speedup - 1:.1%} from it**
> ({most.low - 1:.1%} to {most.high - 1:.1%}) in {most.test}, its best test. No measurement tests either number.
""")

# %%
steps = pd.DataFrame(
    [(step, plan.kernel, kb.explain(plan).seconds, *kb.speedup(plans["stock"], plan)) for step, plan in plans.items()],
    columns=["step", "kernel", "seconds", "speedup", "low", "high"],
)
record("modelled", steps=steps, ranking=pd.DataFrame(ranking), gains=gains, against_published=against)
