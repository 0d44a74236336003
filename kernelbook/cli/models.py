"""The commands about a whole model."""

import textwrap
from collections.abc import Iterable
from typing import Any

import click

import kernelbook as kb
from kernelbook import files
from kernelbook.cli import options
from kernelbook.cli.printing import print_json, progress
from kernelbook.models.mixes import CONVERTED, MIXES


def _listing(title: str, names: Iterable[str]) -> str:
    """A paragraph of help. Click would break a name at its hyphens."""
    return "\b\n" + textwrap.fill(f"{title}: {', '.join(names)}.", 76, break_on_hyphens=False) + "\n\n"


_PRESETS = _listing("Presets", files.bundled("data/models", ".json"))
_QUANTS = _listing("Quants", [*sorted(MIXES), *CONVERTED, "MXFP4+F16", "and Unsloth's, such as UD-IQ2_M or UD-Q4_K_XL"])
_CACHES = "Cache types: f16, bf16, f32, q8_0, q5_1, q5_0, q4_1, q4_0, iq4_nl."


@click.command(cls=options.Command, epilog=_PRESETS + _QUANTS + _CACHES)
@click.argument("model")
@click.option("--device", required=True, metavar="D,D", help="Bundled devices, host, TOML files, or all.")
@options.backend
@click.option("--quant", metavar="Q,Q", help="Mixes of types, such as Q4_K_M or UD-Q4_K_XL.")
@click.option("--size", metavar="SIZE", help="The file's size, such as '4.58 GiB'. The mix is adjusted to match.")
@options.counts("-p", "--n-prompt", default=512, help="Prompt lengths; 0 skips prefill.")
@options.counts("-n", "--n-gen", default=128, help="Tokens to generate; 0 skips decode.")
@options.counts("-d", "--depth", default=0, help="Tokens that are already cached.")
@click.option("--ubatch", "-ub", default=512, show_default=True, help="The largest micro-batch.")
@click.option("--kv-type", default="f16", show_default=True, help="The type of the KV cache.")
@click.option("--flash-attn", "-fa", type=bool, default=True, metavar="0|1", help="Flash attention. Default: 1.")
@click.option("--parallel", "-np", default=1, show_default=True, help="Sequences that advance together.")
@click.option("--draft", "-md", metavar="MODEL", help="Decode speculatively, with a draft model, head or new-head.")
@click.option(
    "--acceptance",
    metavar="A",
    help="Your own figure: the chance that a drafted token is kept if those before it were, such as 0.7. "
    "Or llama-server's 'draft acceptance' with the draft length of that run, such as 0.58:3.",
)
@click.option("--draft-length", type=int, metavar="N", help="Tokens drafted in a step. Default: the best, up to 16.")
@click.option("--threads", "-t", type=int, metavar="N", help="On a CPU. Default: one for each core.")
@click.option("--build", type=int, metavar="N", help="llama.cpp's build number. Default: the device's, or the newest.")
@options.design
@options.variant
@options.settings
@click.option("--faster", multiple=True, metavar="OP=FACTOR", help="What if this op were so many times as fast?")
@options.as_json
def estimate(settings: tuple[str, ...], faster: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Model llama-bench's rates for a model on a device.

    MODEL is a preset, a GGUF file, a config.json or its folder, or a Hugging Face name such as owner/repo:Q4_K_M.
    --set dram_bandwidth=2x asks what-if. As in llama-bench, repeating -p, -n or -d adds to its list.
    """
    changes, factors = options.assignments("--set", settings), options.assignments("--faster", faster)
    result = kb.estimate(**arguments)
    if changes or factors:
        if clash := {"self", "faster"} & changes.keys():
            raise kb.InputError(f"unknown figure or override {min(clash)!r}")
        result = result.what_if(factors, **changes)
    if as_json:
        print_json(result.as_json())
        for note in result.notes:
            progress(f"note: {note}")
    else:
        print(result)


@click.command(cls=options.Command)
@click.argument("log")
@options.model
@options.device
@options.backend
@options.quant
@options.design
@options.variant
@click.option("--where", multiple=True, metavar="SETTING=VALUE", help="Fit only such rows.")
@click.option("--out", required=True, metavar="FILE.toml", help="The device file to write.")
@click.option("--force", is_flag=True, help="Replace that file if it exists.")
@options.as_json
def calibrate(where: tuple[str, ...], out: str, force: bool, as_json: bool, **arguments: Any) -> None:
    """Fit a device to your own log, and write it as a new device file."""
    from kernelbook.fit.result import require_free

    path = require_free(out, force)
    result = kb.calibrate(where=options.assignments("--where", where), **arguments)
    result.save(path, overwrite=force)
    if as_json:
        print_json(result.as_json())
        for note in result.notes:
            progress(f"note: {note}")
    else:
        print(result)
    progress(f"wrote {path}")
