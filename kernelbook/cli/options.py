"""Options that several commands share."""

from collections.abc import Iterable

import click

from kernelbook.errors import InputError

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
as_csv = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
device = click.option("--device", required=True, metavar="D", help="A bundled device, host, or a TOML file.")
design = click.option("--design", help="Default: the device's own.")
variant = click.option("--variant", default="after", show_default=True, help="before or after the pull request.")
settings = click.option(
    "--set", "settings", multiple=True, metavar="NAME=VALUE", help="Change a choice or a device figure."
)
model = click.option("--model", help="A preset, a GGUF file, or a config.json or its folder.")
quant = click.option("--quant", metavar="Q", help="A mix of llama-quantize, such as Q4_K_M.")


def assignments(option: str, given: Iterable[str]) -> dict[str, str]:
    found = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"{option} takes NAME=VALUE, not {text!r}")
        found[name.strip()] = value.strip()
    return found
