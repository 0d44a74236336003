"""An estimate in words and tables."""

from collections.abc import Sequence
from typing import NamedTuple

from kernelbook.catalogue import design_of
from kernelbook.device.backends import FITTED_BACKENDS
from kernelbook.device.builds import NEWEST
from kernelbook.device.cpu import cores_of, has_cores
from kernelbook.models.memory import MOST_TOKENS
from kernelbook.models.model import Model
from kernelbook.models.notes import past_context
from kernelbook.models.rates import Rate
from kernelbook.models.setup import Setup
from kernelbook.models.speculation import LENGTHS
from kernelbook.text import Kind, Link, Note, Table, binary_size, duration, noted, plain

_SHOWN = 0.02  # the least share of the time for which an op is listed


def _label(model: Model) -> str:
    is_named = not model.quant or model.quant in model.name.upper()
    return plain(model.name if is_named else f"{model.name} {model.quant}")


class Run(NamedTuple):
    """The tests of a model in one quant, on one device."""

    setup: Setup
    rates: list[Rate]

    @property
    def label(self) -> str:
        return _label(self.setup.model)

    @property
    def largest(self) -> Rate:
        """The test that needs the most memory."""
        return max(self.rates, key=lambda rate: rate.memory["needed"])


def _rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _misfit(run: Run) -> str | None:
    over = [rate.test for rate in run.rates if not rate.fits]
    if not over:
        return None
    memory = run.largest.memory
    room = binary_size(max(memory["present"] - memory["reserve"], 0))
    needs = f"it needs {binary_size(memory['needed'])}, and {room} is free"
    return f"{run.label} does not fit in the device's memory in {', '.join(over)}: {needs}. The rates are as if it did."


def names_among(some: Sequence[Run], runs: Sequence[Run]) -> str:
    """Their devices, their quants or both: whatever tells them from the other runs."""
    for name in (lambda run: run.setup.device.name, lambda run: run.label):
        names = dict.fromkeys(map(name, some))
        if sum(name(run) in names for run in runs) == len(some):
            return ", ".join(names)
    return ", ".join(f"{run.label} on {run.setup.device.name}" for run in some)


def _on_one_device(runs: Sequence[Run]) -> bool:
    return len({run.setup.device.name for run in runs}) == 1


def misfits(runs: Sequence[Run]) -> list[Note]:
    if _on_one_device(runs):
        return noted(Kind.WARNING, filter(None, map(_misfit, runs)))
    over = [run for run in runs if not run.largest.fits]
    if not over:
        return []
    return [Note(f"{names_among(over, runs)}: The model does not fit. The rates are as if it did.", Kind.WARNING)]


def tables(runs: Sequence[Run]) -> list[str | Table]:
    """With the sentences that lead to each. The fewer the runs, the more is said of each."""
    if not _on_one_device(runs):
        return [_devices_table(runs), _how_it_is_run(runs), *_speculation(runs)]
    first, *others = runs
    details = _memory_table(runs) if others else [*_breakdown(first), _memory_sentence(first)]
    return [_rates_table(runs), _how_it_is_run(runs), *_speculation(runs), *_nearest_measurements(runs), *details]


def _devices_table(runs: Sequence[Run]) -> Table:
    """A row for each run, and a column for each test."""
    header = ["model", "device", "backend", "fits"]
    header += [f"{rate.test}, t/s (modelled, 80% interval)" for rate in runs[0].rates]
    rows = []
    for run in runs:
        row = [run.label, run.setup.device.name, run.largest.backend, "yes" if run.largest.fits else "no"]
        for rate in run.rates:
            gain = f", {rate.speedup.value:.2f}x" if rate.speedup else ""
            row.append(f"{_rounded(rate.tokens_per_s)} ({_rounded(rate.low)} to {_rounded(rate.high)}){gain}")
        rows.append(row)
    return Table(header, rows)


def _nearest_measurements(runs: Sequence[Run]) -> list[str | Table]:
    """To the last test of each phase."""
    last = {(run.label, rate.kind): rate.nearest for run in runs for rate in run.rates}
    rows = []
    for one in filter(None, last.values()):
        about = [f"{one['model']} {one['quant']}", one["device"], one["build"] or "not stated", one["test"]]
        rows.append((*about, _rounded(one["tokens_per_s"]), one["measured_by"], Link(one["source"])))
    header = ["model", "device", "build", "test", "t/s (published)", "by", "source"]
    lead = f"The nearest published measurements on this backend{', which have no draft' * bool(runs[0].setup.draft)}:"
    return [lead, Table(header, list(dict.fromkeys(rows)))] if rows else []


def _speculation(runs: Sequence[Run]) -> list[str | Table]:
    draft = runs[0].setup.draft
    if not draft:
        return []
    summary, by_length = [], []
    for run, rate in [(one, rate) for one in runs for rate in one.rates]:
        if own := rate.speculation:
            about = [names_among([run], runs)] * (len(runs) > 1) + [rate.test]
            gain = "{value:.2f}x ({low:.2f} to {high:.2f})".format_map(own["speedup"])
            step = [f"{own['tokens_per_step']:.2f}", f"{own['accepted_share']:.2f}"]
            summary.append([*about, str(own["length"]), str(own["best_length"]), *step, gain])
            by_length.append(about + [_rounded(one["tokens_per_s"]) for one in own["lengths"]])
    header = ["of"] * (len(runs) > 1) + ["test"]
    columns = ["draft length", "best length", "tokens a step", "accepted / generated", "over plain decoding"]
    types = "" if draft.model.quant else f" in {draft.model.matrices[0].type.upper()}"
    name = "a head" if draft.is_a_head else _label(draft.model) + types
    return [
        f"With {name} as the draft, and a chance of {draft.acceptance:.3g} that a drafted token is kept if those "
        "before it were. The rates, the ops and the memory include the draft.",
        Table(header + columns, summary),
        "Tokens/s at each draft length (modelled):",
        Table([*header, "plain", *map(str, draft.lengths)], by_length),
    ]


def about_the_draft(run: Run) -> list[Note]:
    draft = run.setup.draft
    if not draft:
        return []
    notes = [
        "The acceptance is your own figure: it depends on the text and the sampling, and the intervals take it as "
        "exact. No published rate validates speculative decoding.",
        "llama-server's 'draft acceptance' is not that chance, but accepted / generated, which falls as drafts get "
        "longer. Give it with the draft length of its run, as in 0.58:3.",
    ]
    notes += [f"The draft: {note.replace(', since no --quant is given', '')}" for note in draft.model.assumptions]
    ends = {rate.test: rate.depth + rate.n_prompt + rate.n_gen for rate in run.rates}
    notes += [f"The draft: {note}" for note in past_context(draft.model, ends)]
    for rate in run.rates:
        if own := rate.speculation:
            plain_rate, *drafted = (one["tokens_per_s"] for one in own["lengths"])
            if max(drafted) <= plain_rate:
                notes.append(f"In {rate.test}, plain decoding is faster than every draft length.")
            elif own["best_length"] >= LENGTHS[-1]:
                notes.append(f"In {rate.test}, a longer draft than those tried may be faster still.")
    if draft.replays:
        notes.append(
            "llama.cpp saves this model's recurrent state at each step, and after a wrong guess runs the kept tokens "
            "again. The copies are costed within the device's memory, and from a card to the host they take longer."
        )
    if run.setup.options.cache.key != "f16":
        notes.append("The draft's cache is f16, as llama.cpp has it by default.")
    if run.setup.build < NEWEST:
        notes.append(f"The steps are those of build {NEWEST}'s server, with the ops of build {run.setup.build}.")
    return noted(Kind.CAVEAT, notes)


def _rates_table(runs: Sequence[Run]) -> Table:
    header = ["model", "size", "params", "device", "test", "t/s (modelled)", "80% interval", "roofline"]
    rows = []
    for run in runs:
        model = run.setup.model
        about = [run.label, binary_size(model.bytes), f"{model.parameters / 1e9:.2f} B", run.setup.device.name]
        for rate in run.rates:
            interval = f"{_rounded(rate.low)} to {_rounded(rate.high)}"
            row = [*about, rate.test, _rounded(rate.tokens_per_s), interval, _rounded(rate.roofline_tokens_per_s)]
            if rate.speedup:
                row.append("{:.2f}x ({:.2f} to {:.2f})".format(*rate.speedup))
            rows.append(row)
    return Table([*header, "speedup"] if runs[0].rates[0].speedup else header, rows)


def _how_it_is_run(runs: Sequence[Run]) -> str:
    options = runs[0].setup.options
    attention = "with" if options.flash_attn else "without"
    builds = " or ".join(dict.fromkeys(str(run.largest.build) for run in runs))
    backend, *others = dict.fromkeys(run.largest.backend for run in runs)
    where = f" on its {backend} backend" if backend and not others else ""
    sentence = f"The ops are those of llama.cpp's build {builds}{where}, {attention} flash attention."
    if backend == "cpu" and not others and _on_one_device(runs) and has_cores(device := runs[0].setup.device):
        sentence += f" They run on {device.threads or cores_of(device)} thread(s)."
    if options.parallel > 1:
        sentence += f" The rates are those of {options.parallel} sequences together."
    return sentence


def _breakdown(run: Run) -> list[str | Table]:
    """Of the last test of each phase."""
    parts: list[str | Table] = []
    limit = design_of(run.setup.device, run.setup.design).hardware.in_words
    for rate in {rate.kind: rate for rate in run.rates}.values():
        seconds = run.setup.tokens(rate.n_prompt, rate.n_gen) / rate.tokens_per_s
        unmodelled = f"{rate.fallback_share:.0%} is in ops that no design models"
        if rate.backend in FITTED_BACKENDS:
            unmodelled += ", which have the backend's fitted costs"
        parts.append(f"Where {rate.test} spends its {duration(seconds)}; {unmodelled}:")
        rows = [
            [f"{op['share']:.0%}", op["op"], op["type"], f"{op['calls']:,}", op["backend_kernel"], limit(op["bound"])]
            for op in rate.ops
            if op["share"] >= _SHOWN
        ]
        parts.append(Table(["share", "of", "type", "calls", "kernel", "limited by"], rows))
    return parts


def _largest_context(run: Run) -> str:
    tokens = run.largest.largest_context
    if tokens == run.setup.model.context:
        return f"{tokens:,} tokens, the model's own limit"
    if tokens == MOST_TOKENS:
        return f"over {tokens:,} tokens"
    return f"{tokens:,} tokens" if tokens else "none"


def _device_memory(run: Run) -> str:
    memory = run.largest.memory
    present = binary_size(memory["present"])
    if not memory["reserve"]:
        return present
    return f"{present}, of which {binary_size(memory['reserve'])} is left to the system"


def _memory_sentence(run: Run) -> str:
    sizes = {name: binary_size(size) for name, size in run.largest.memory.items()}
    needs = "Memory: about {needed} (weights {weights}, cache {cache}, compute {compute}).".format_map(sizes)
    if run.largest.memory["host"]:
        needs += f" Another {sizes['host']} of embeddings stays in the host's memory."
    return f"{needs} The device has {_device_memory(run)}. The largest context that fits: {_largest_context(run)}."


def _memory_table(runs: Sequence[Run]) -> list[str | Table]:
    columns = ["weights", "cache", "compute", "needed"]
    rows = []
    for run in runs:
        sizes = [binary_size(run.largest.memory[name]) for name in columns]
        rows.append([run.label, *sizes, _largest_context(run)])
    return [f"The device has {_device_memory(runs[0])}.", Table(["model", *columns, "largest context"], rows)]
