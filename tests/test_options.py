"""No value on a command line is dropped without a word."""

import json

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelbook import cli
from kernelbook.cli import options

ESTIMATE = "estimate", "llama-3.2-1b", "--device", "gfx1151", "--quant", "Q4_0", "--json"
SINGLE_VALUED = [
    pytest.param(command, option, id=f"{command.name} {option.opts[0]}")
    for command in cli.app.commands.values()
    for option in command.params
    if isinstance(option, click.Option) and not (option.multiple or option.is_flag)
]


def test_repeated_counts_add_up(command):
    code, out, err = command(*ESTIMATE, "-p", "4,8", "--n-prompt", "2", "-n", "0", "-n", "1", "-d", "0", "-d", "9")
    tests = ["pp4", "pp8", "pp2", "tg1"]
    assert [rate["test"] for rate in json.loads(out)] == tests + [f"{test} @ d9" for test in tests]
    assert (code, "warning" in err) == (0, False)


@pytest.mark.parametrize(("subcommand", "option"), SINGLE_VALUED)
def test_any_other_repeated_option_is_named(subcommand, option, capsys):
    def warnings_for(*values):
        words = [word for value in values for word in (option.opts[0], *[value] * option.nargs)]
        subcommand.make_context(subcommand.name, words, resilient_parsing=True)
        return capsys.readouterr().err

    assert warnings_for("1") == ""
    assert f"{max(option.opts, key=len)} is given 2 times" in warnings_for("1", "2")


def test_each_assignment_is_kept_or_named(capsys):
    @given(st.lists(st.tuples(st.sampled_from(["a", "A", "b", " b "]), st.sampled_from("123"))))
    def check(pairs):
        kept = options.assignments("--set", [f"{name}={value}" for name, value in pairs])
        warnings = capsys.readouterr().err.lower()
        pairs = [(name.strip().lower(), value) for name, value in pairs]
        assert sorted((name.lower(), value) for name, value in kept.items()) == sorted(dict(pairs).items())
        for name, value in pairs:
            assert dict(pairs)[name] == value or f"{name}={value} is ignored" in warnings

    check()


def test_the_commands_warn(command):
    _, out, err = command(*ESTIMATE, "-p", "0", "-n", "1", "--faster", "output=2", "--faster", "OUTPUT=1")
    assert json.loads(out)[0]["speedup"]["value"] == 1
    assert "--faster output=2 is ignored" in err
    assert "-p tokens=4 is ignored" in command("report", "01", "-p", "tokens", "4", "-p", "Tokens", "many")[2]
    assert "--csv is ignored" in command("read", "| test | t/s |\n| tg1 | 1.00 |\n", "--csv", "--json")[2]
