"""The types that llama-quantize gives each kind of matrix in each of its mixes.

A mix that cannot be made without an importance matrix is as it is with one, and any other as it is without.
"""

from collections.abc import Callable
from typing import NamedTuple


class Place(NamedTuple):
    """Where a matrix stands among those of its kind, and in what model."""

    number: int
    total: int
    group: int  # the heads that share a KV head
    experts: int


Condition = Callable[[Place], bool]
Rules = tuple[tuple[Condition, str], ...]  # the first that holds gives the type


def always(place: Place) -> bool:
    return True


def first(count: int) -> Condition:
    return lambda place: place.number < count


def first_eighth(place: Place) -> bool:
    return place.number < place.total // 8


def first_sixteenth(place: Place) -> bool:
    return place.number < place.total // 16


def middle(place: Place) -> bool:
    """All but the first and last eighths."""
    return place.total // 8 <= place.number < 7 * place.total // 8


def favoured(place: Place) -> bool:
    """The first and last eighths, and every third between them."""
    return not middle(place) or (place.number - place.total // 8) % 3 == 2


def grouped(place: Place) -> bool:
    """Values are then few, so that more bits cost little."""
    return place.group >= 4


def grouped_or_routed(place: Place) -> bool:
    return grouped(place) or place.experts >= 4


def like_mixtral(place: Place) -> bool:
    return place.experts == 8


def favoured_in_mixtral(place: Place) -> bool:
    return like_mixtral(place) and favoured(place)


def all_in(type: str) -> Rules:
    return ((always, type),)


class Mix(NamedTuple):
    usual: str
    head: str = "q6_k"
    embedding: str | None = None  # if it is not tied
    query_and_key: Rules = ()
    value: Rules = ()
    attention_output: Rules = ()
    gate_and_up: Rules = ()
    down: Rules = ()
    is_tiny: bool = False  # of under 3 bits, for which several general rules differ


_MIXTRALS_OUTPUT: Rules = ((like_mixtral, "q5_k"),)


def _tiny(usual: str, richer: str, attention_output: str) -> Mix:
    return Mix(
        usual,
        head="q5_k",
        embedding=richer,
        value=((grouped_or_routed, "q4_k"), *all_in(richer)),
        attention_output=_MIXTRALS_OUTPUT + all_in(attention_output),
        down=((first_eighth, richer),),
        is_tiny=True,
    )


def _iq4(usual: str) -> Mix:
    return Mix(usual, value=((grouped, "q5_k"),), attention_output=_MIXTRALS_OUTPUT, down=((first_eighth, "q5_k"),))


MIXES = {
    **{name: Mix(name.lower()) for name in ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q1_0", "Q6_K")},
    **{name: Mix(name.lower(), embedding="q4_k") for name in ("Q2_0", "TQ1_0", "TQ2_0")},
    "Q8_0": Mix("q8_0", head="q8_0"),
    "MXFP4": Mix("mxfp4", head="q8_0"),  # for experts only
    "Q5_K_M": Mix("q5_k", value=((favoured, "q6_k"),), down=((favoured, "q6_k"),)),
    "Q5_K_S": Mix("q5_k"),
    "Q4_K_M": Mix("q4_k", value=((favoured, "q6_k"),), attention_output=_MIXTRALS_OUTPUT, down=((favoured, "q6_k"),)),
    "Q4_K_S": Mix(
        "q4_k", value=((first(4), "q5_k"),), attention_output=_MIXTRALS_OUTPUT, down=((first_eighth, "q5_k"),)
    ),
    "Q3_K_L": Mix(
        "q3_k",
        value=all_in("q5_k"),
        attention_output=((like_mixtral, "q3_k"), *all_in("q5_k")),
        down=all_in("q5_k"),
    ),
    "Q3_K_M": Mix(
        "q3_k",
        value=((first(2), "q5_k"), *all_in("q4_k")),
        attention_output=_MIXTRALS_OUTPUT + all_in("q4_k"),
        down=((first_sixteenth, "q5_k"), *all_in("q4_k")),
    ),
    "Q3_K_S": Mix("q3_k", attention_output=_MIXTRALS_OUTPUT),
    "Q2_K": Mix(
        "q2_k",
        value=((grouped, "q4_k"), *all_in("q3_k")),
        attention_output=_MIXTRALS_OUTPUT + all_in("q3_k"),
        down=all_in("q3_k"),
    ),
    "Q2_K_S": Mix("q2_k", value=((grouped, "q4_k"),), down=((first_eighth, "q4_k"),)),
    "IQ4_NL": _iq4("iq4_nl"),
    "IQ4_XS": _iq4("iq4_xs"),
    "IQ3_M": Mix(
        "iq3_s",
        value=all_in("q4_k"),
        attention_output=_MIXTRALS_OUTPUT + all_in("q4_k"),
        down=((first_eighth, "q4_k"), (favoured_in_mixtral, "q4_k")),
    ),
    "IQ3_S": Mix("iq3_s", value=((grouped, "q4_k"),), attention_output=_MIXTRALS_OUTPUT),
    "IQ3_XS": Mix(
        "iq3_s",
        query_and_key=all_in("iq3_xxs"),
        value=((grouped, "q4_k"),),
        attention_output=_MIXTRALS_OUTPUT,
        gate_and_up=((middle, "iq3_xxs"),),
    ),
    "IQ3_XXS": Mix(
        "iq3_xxs",
        head="q5_k",
        embedding="iq3_s",
        query_and_key=all_in("iq2_s"),
        value=((grouped, "q4_k"),),
        attention_output=_MIXTRALS_OUTPUT + all_in("iq3_s"),
    ),
    "IQ2_M": _tiny("iq2_s", richer="iq3_s", attention_output="iq3_s"),
    "IQ2_S": _tiny("iq2_xs", richer="iq3_s", attention_output="iq3_s"),
    "IQ2_XS": _tiny("iq2_xs", richer="q2_k", attention_output="iq2_xs"),
    "IQ2_XXS": _tiny("iq2_xxs", richer="q2_k", attention_output="iq2_xxs"),
    "IQ1_M": _tiny("iq1_m", richer="q2_k", attention_output="iq2_xxs"),
    "IQ1_S": _tiny("iq1_s", richer="q2_k", attention_output="iq2_xxs"),
}

_FALCONS_DOWN: dict[str, Rules] = {
    "Q3_K_M": ((first_sixteenth, "q5_k"), (favoured, "q4_k")),
    "Q3_K_L": all_in("q4_k"),
    "Q4_K_M": ((first_sixteenth, "q6_k"), (favoured, "q5_k")),
    "Q4_K_S": (),
}
CONVERTED = ("NVFP4", "F8_E4M3")  # llama-quantize cannot make these. The converter keeps them from a checkpoint


def mix_for(name: str, architecture: str) -> Mix:
    mix = MIXES[name]
    if architecture != "falcon":
        return mix
    mix = mix._replace(head="q8_0", down=_FALCONS_DOWN.get(name, mix.down))
    if mix.is_tiny:
        return mix
    return mix._replace(attention_output=all_in("q4_k") if name == "Q3_K_L" else ())
