"""Options that several commands share, and what becomes of one that is repeated."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import click

from kernelbook.cli.printing import progress
from kernelbook.errors import InputError

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
as_csv = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
device = click.option("--device", required=True, metavar="D", help="A bundled device, host, or a TOML file.")
backend = click.option("--backend", help="cuda, rocm, vulkan, metal, cpu or hexagon. Default: the device's usual one.")
design = click.option("--design", help="A bundled design, or your own as module:NAME. Default: the device's.")
variant = click.option("--variant", default="after", show_default=True, help="before or after the pull request.")
settings = click.option(
    "--set", "settings", multiple=True, metavar="NAME=VALUE", help="Change a choice or a device figure."
)
model = click.option("--model", help="A preset, a GGUF file, a config.json or its folder, or a Hugging Face name.")
quant = click.option("--quant", metavar="Q", help="A mix of llama-quantize, such as Q4_K_M.")


class Command(click.Command):
    """Click keeps the last value of a repeated option, and would say nothing of the others."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, list(args))
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                name = max(option.opts, key=len)
                last = values[str(option.name)]
                progress(f"warning: {name} is given {count} times, and all but the last, {last!r}, are ignored")
        if ctx.params.get("as_json") and ctx.params.get("as_csv"):
            progress("warning: --csv is ignored, since --json is given too")
        return rest


class Group(click.Group):
    command_class = Command


def by_name(option: str, pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Of names that differ at most in letter case, the last counts, and a warning names the others."""
    kept: dict[str, tuple[str, str]] = {}
    for name, value in pairs:
        old_name, old_value = kept.get(name.lower(), (name, value))
        if old_value != value:
            progress(f"warning: {option} {old_name}={old_value} is ignored, since {name}={value} comes after it")
        kept[name.lower()] = name, value
    return dict(kept.values())


def assignments(option: str, given: Iterable[str]) -> dict[str, str]:
    pairs = []
    for text in given:
        name, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"{option} takes NAME=VALUE, not {text!r}")
        pairs.append((name.strip(), value.strip()))
    return by_name(option, pairs)


def counts(*names: str, default: int, help: str) -> Callable[[Any], Any]:
    """A list with commas. As in llama-bench, a repeat of the option adds to the list."""
    return click.option(
        *names,
        multiple=True,
        default=[str(default)],
        callback=lambda context, option, lists: ",".join(lists),
        show_default=True,
        metavar="N,N",
        help=help,
    )
