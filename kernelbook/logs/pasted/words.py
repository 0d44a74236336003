"""What a label's words may say: a side, a build, or a subject such as a model."""

import re
from collections.abc import Collection
from functools import cache, lru_cache
from itertools import chain

from kernelbook import files
from kernelbook.logs.cards import card_in

PLAINLY, _IN_EVERYDAY_WORDS, BY_A_WITH = 3, 2, 1
_MOST_FACTORED = 32  # labels

_THE_CHANGE = r"(?:(?:this|the|my) )?(?:pr|patch)|(?:this|the|my) (?:changes?|branch|commit|fix)"
_THE_BASELINE = r"before|(?<!latest )(?<!current )(?:\w+/)?master|main(?:line)?|baseline|upstream|vanilla|unpatched"
_NEW = rf"after|{_THE_CHANGE}|patched|post-(?:pr|patch)|optimi[sz](?:ed|ations?)|(?:pr)?#\d+|pr-?\d+"
_OLD = rf"(?:without|w/o|before|not?|pre)[ -](?:{_NEW}|it)|(?:{_THE_BASELINE})(?! ?\+| with (?:{_THE_CHANGE}))"
_EVERYDAY = r"(?P<old>base|old|orig(?:inal)?|stock|previous|pre|was|(?:up|down) from)|new|post|branch|mine|ours|fixed"
_SIDE_WORDS = {
    PLAINLY: re.compile(rf"(?<![^\W_]|[.-])(?:(?P<old>{_OLD})|{_NEW})(?![^\W_]|-|\.\w)", re.IGNORECASE),
    _IN_EVERYDAY_WORDS: re.compile(rf"(?<![^\W_]|[.-])(?:{_EVERYDAY})(?![^\W_]|[.-])", re.IGNORECASE),
    BY_A_WITH: re.compile(r"(?<![\w.-])(?:(?P<old>without|w/o)|with)\b", re.IGNORECASE),
}
_BOTH_SIDES = re.compile(r"(?i)\b(vs|versus)\b|\w ?(/| and | & ) ?(after|before|pr)\b|\w and (master|this|the pr)\b")
_ANOTHER_RUN = re.compile(
    r"(and )?(once )?again|re-?run|repeat(ed)?|(first|second|third|another|next) (run|try)"
    r"|(run|try|trial|round|pass|iteration) #?\d+((/| of )\d+)?"
)
_VERSION = r"(?:\bv|^|(?<=[a-z] ))(\d(?:\.\d+)+)(?! ?\w)"
_RELEASE = re.compile(rf"(?i)\b(?:b|build )(?!1024|2048|4096|8192|16384)(\d{{4,5}})\b|{_VERSION}")
_COMMIT = re.compile(r"\b(?=\d*[a-f])(?=[a-f]*\d)[\da-f]{7,40}\b")
PARAMETERS = r"(?<![a-z\d.])(?:e|\d+x)?\d+(?:\.\d+)?b(?![a-z\d])"
_QUANT = r"(?<![a-z\d])(?:[it]?q\d(?:_[a-z\d]{1,3}(?:_(?:x?[sml])\b)?)?|b?fp?(?:16|32)|\w\wfp4)(?![a-z\d])"
_NUMBER = re.compile(r"(?<![a-z_\d])\d[\d.,x\u00d7]*k?")
_SUBJECTS = re.compile(
    r"(?i)(model|gpu|cpu|device|card|chip|soc|machine|hardware|platform|system|host|phone|test|task|bench|metric|op"
    r"|operat(or|ion)|shape|case|scenario|workload|size|param|prompt|input|context|ctx|length|step)(s|mark|_\w+)?\b"
)
_THINGS = (
    r"\b(ryzen|epyc|xeon|core|graviton|snapdragon|adreno|mali|pixel|galaxy|raspberry|jetson|radeon|gfx)\w*( \w+)?"
    r"|^i?[cgn]pu$|\w+ prompt|\b(softmax|rope|mul_mat\w*|gem[mv]|\w*norm|encode|total|min|max|median|p[59]\d)\b"
)


@lru_cache(maxsize=1024)
def polarity(label: str) -> int:
    """Negative for the old side, positive for the new, and 0 for neither. Its size says how it was told."""
    for strength, form in () if _BOTH_SIDES.search(label) else _SIDE_WORDS.items():
        if word := form.search(label):  # the first decides, as in "this PR, rebased on master"
            # In a sentence, "the main points" and "a new way" name no side, unless they end it.
            stands_out = len(label.split()) <= 3 or word.end() == len(label) or label.lower().startswith("with")
            if stands_out or (strength == PLAINLY and word[0].lower() != "main"):
                return -strength if word["old"] else strength
    return 0


@lru_cache(maxsize=1024)
def says_another_run(label: str) -> bool:
    """Such as "Run 2", which shows that the same thing was measured again."""
    return bool(_ANOTHER_RUN.fullmatch(label.strip("#*:.-= ").lower()))


def factored(labels: Collection[str], is_a_setting: bool) -> dict[str, tuple[str, str]]:
    """Such as "NEON old", "NEON new" and "AVX2 old" as two axes: the words that halve them, and the rest of each.

    A setting gives up only a side, and does so even alone, as in "llama 8B (PR)".
    """
    words = {label: re.findall(r"[^\s,()\[\]]+", label) for label in labels if len(labels) <= _MOST_FACTORED}
    for word in sorted(dict.fromkeys(chain(*words.values())), key=lambda word: not polarity(word)):
        parts = {}
        for label, own in words.items():
            half = {other for other in labels if (word in words[other]) == (word in own)}
            part = [one for one in own if half == {other for other in labels if one in words[other]}]
            part = list(filter(polarity, part)) if is_a_setting else part
            parts[label] = " ".join(part), " ".join(one for one in own if one not in part)
        names, rests = zip(*parts.values(), strict=True)
        is_a_product = len(set(rests)) < len(rests) > 2 and (polarity(word) or (all(names) and not word[0].isdigit()))
        if any(names) and all(rests) and (is_a_product or (is_a_setting and abs(polarity(word)) == PLAINLY)):
            return parts
    return {}


def release(label: str) -> tuple[int, ...]:
    """The number of one such as b9100 or v1.2."""
    found = _RELEASE.search(label)
    return tuple(map(int, (found[1] or found[2]).split("."))) if found else ()


def turn(label: str) -> tuple[int, ...]:
    """Releases are in the order of their numbers, and off comes before on."""
    switch = re.search(r"(?i)(?:^|[ =])(?:(off|disabled|0)|on|enabled|1)$", label)
    return (0 if switch[1] else 1,) if switch else release(label)


def are_builds(labels: Collection[str]) -> bool:
    builds = [release(label) or _COMMIT.findall(label) for label in labels]
    return all(builds) and len(set(map(str, builds))) == len(labels)


@cache
def families_pattern() -> str:
    """Those of the bundled models, as a pattern."""
    return "|".join(sorted({re.split("[^a-z]", name)[0] for name in files.bundled("data/models", ".json")}))


def _differ_in(form: str, labels: Collection[str]) -> bool:
    return len({re.sub("[-_ ]", "", found[0]) for label in labels if (found := re.search(form, label.lower()))}) > 1


def are_models_or_devices(labels: Collection[str]) -> bool:
    """Beyond doubt, whatever else they say."""
    cards = {card_in(label, is_free_text=True).models for label in labels}
    return len(cards - {frozenset()}) > 1 or _differ_in(PARAMETERS, labels)


def are_sizes(labels: Collection[str]) -> bool:
    """They differ in a large number, or only in one that is no switch's 0 or 1."""
    numbers = {number for label in labels for number in _NUMBER.findall(label.lower())}
    differ_only_in_it = len({_NUMBER.sub("", label.lower()) for label in labels}) == 1 and numbers - {"0", "1"}
    return bool(differ_only_in_it or _differ_in(r"(?<![\w#])\d{3,5}\b", labels)) and not are_builds(labels)


def are_subjects(name: str, labels: Collection[str]) -> bool:
    """Whether the labels, which stand under the heading `name`, are of different tests, models or devices."""
    family = rf"\b(?:{families_pattern()})(?![.-]?(?:cpp|[bcs][a-z]{{2}}))[-_ ]?[\d.]*"
    forms = (_QUANT, _THINGS, family, rf"[\w.]+[-_ ]{PARAMETERS}")
    is_said = _SUBJECTS.match(name) or all(map(_SUBJECTS.match, labels))
    return bool(is_said) or are_models_or_devices(labels) or any(_differ_in(form, labels) for form in forms)
