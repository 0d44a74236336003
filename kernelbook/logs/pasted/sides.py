"""Whether a label names the run before a change, or the run after it."""

import re
from functools import lru_cache

PLAINLY, BY_A_WITH = 2, 1

_THE_CHANGE = r"(?:(?:this|the|my) )?(?:pr|patch)|(?:this|the|my) (?:changes?|branch|commit|fix)"
_WITHOUT_THE_CHANGE = rf"(?:without|w/o|before) (?:{_THE_CHANGE}|it)"
_THE_BASELINE = r"before|(?:\w+/)?master|main|baseline|upstream|vanilla|unpatched|pre-(?:pr|patch)"
_PLUS_THE_CHANGE = rf" ?\+| with (?:{_THE_CHANGE})"
_OLD = rf"{_WITHOUT_THE_CHANGE}|(?:{_THE_BASELINE})(?!{_PLUS_THE_CHANGE})"
_NEW = rf"after|{_THE_CHANGE}|patched|post-(?:pr|patch)|optimi[sz]ed|optimi[sz]ation|#\d+"
_PLAIN_WORD = re.compile(rf"(?<![\w.-])(?:(?P<old>{_OLD})|{_NEW})(?![\w-]|\.\w)")
_EVERYDAY_WORD = re.compile(
    r"(?<![\w.-])(?:(?P<old>main|base|old|original|stock)|new|branch|mine|ours|fixed)(?![\w.-])"
)
_WITH = re.compile(r"(?:\w+ )?(?:(?P<old>without|w/o)|with)\b")
_BOTH_SIDES = re.compile(r"\b(vs|versus)\b|\w ?(/| and ) ?(after|before|pr)\b|\w and (master|this|the pr)\b")


def _is_brief(text: str) -> bool:
    return len(text.split()) <= 2


def _plain_word(text: str) -> re.Match[str] | None:
    """The first one decides, as in "this PR, rebased on master". In "the main points", main is no branch."""
    found = _PLAIN_WORD.search(text)
    if found and found[0] == "main" and not (_is_brief(text) or text.endswith("main")):
        return None
    return found


def _everyday_word(text: str) -> re.Match[str] | None:
    """Such as new, which names a side only in a brief label, at a label's end, or after a with."""
    found = _EVERYDAY_WORD.search(text)
    return found if found and (_is_brief(text) or found.end() == len(text) or text.startswith("with")) else None


@lru_cache(maxsize=1024)
def polarity(label: str) -> int:
    """Negative for the old side, positive for the new, and 0 for neither. Its size says how it was told."""
    text = label.lower()
    if _BOTH_SIDES.search(text):
        return 0
    if word := _plain_word(text) or _everyday_word(text):
        return -PLAINLY if word["old"] else PLAINLY
    if word := _WITH.match(text):
        return -BY_A_WITH if word["old"] else BY_A_WITH
    return 0
