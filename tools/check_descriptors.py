"""Set `kernelbook bd` against mlir-aie's own tests: python tools/check_descriptors.py MLIR_AIE/test

A unit is one part of a test file. It must fail if it expects an error of a descriptor op, and must pass if it expects
no error. A unit that expects some other error, as of a lock or a route, says nothing of its descriptors.
"""

import re
import sys
from collections import Counter
from pathlib import Path

from kernelbook.descriptors import text
from kernelbook.descriptors.verdict import verdict
from kernelbook.descriptors.written import Unchecked, Written
from kernelbook.errors import InputError

DESCRIPTOR = re.compile(r"dma_bd\b|dma_memcpy_nd")
EXPECTED = re.compile(r"expected-error(?:-re)? ?(?:@(\+\d+|below))?")
CHECKED = re.compile(r"CHECK.*error.*")


def expectation(unit: str, must_fail: bool) -> str:
    lines = unit.splitlines()
    errors = CHECKED.findall(unit)
    for number, line in enumerate(lines):
        if expected := EXPECTED.search(line):
            ahead = 1 if expected[1] == "below" else int(expected[1] or 0)
            errors.append(lines[number + ahead])
    if any(DESCRIPTOR.search(error) for error in errors):
        return "must fail"
    return "other" if errors or must_fail else "must pass"


def outcome(unit: str) -> tuple[str, str]:
    """With the reason."""
    found = text.read(unit)
    verdicts = [verdict(one, one.place.tile or "shim") for one in found if isinstance(one, Written)]
    if broken := {violation["rule"] for one in verdicts for violation in one["violations"]}:
        return "illegal", ", ".join(sorted(broken))
    if unchecked := [one for one in found if isinstance(one, Unchecked)]:
        return "run-time values" if unchecked[0].is_dynamic else "not checked", unchecked[0].reason
    return "legal", ""


def main(folder: Path) -> None:
    counts: Counter[tuple[str, str]] = Counter()
    for path in sorted(folder.rglob("*.mlir")):
        whole = path.read_text(errors="replace")
        must_fail = bool(re.search(r"RUN: *not |XFAIL", whole))
        for number, unit in enumerate(re.split(r"// ?-----", whole), start=1):
            try:
                got, reason = outcome(unit)
            except InputError:  # it has no descriptor
                continue
            wanted = expectation(unit, must_fail)
            counts[wanted, got] += 1
            if (wanted, got) in {("must fail", "legal"), ("must pass", "illegal")} or got == "not checked":
                print(f"{path.relative_to(folder)}, unit {number}: {wanted}, and is {got}. {reason}")
    for (wanted, got), count in sorted(counts.items()):
        print(f"{wanted}, {got}: {count}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
