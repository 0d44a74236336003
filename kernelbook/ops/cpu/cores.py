"""Keeping a call's threads on different cores.

Linux often wakes a helper on the core of the thread that woke it, and leaves it there for milliseconds
while another core idles. So the waker gives way once, and a helper that finds itself there moves off.
"""

import sys

from kernelbook.ops.cpu.native import call, inlined, symbol, words

_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_MASK_BYTES = 128


@inlined
def give_way() -> None:
    """Let a thread that is waiting for this core run."""
    call(symbol(_YIELD), 0, 0, 0)


if sys.platform == "linux":

    @inlined
    def current_core() -> int:
        return call(symbol("sched_getcpu"), 0, 0, 0) & 0xFFFFFFFF

    @inlined
    def leave_core(core: int) -> None:
        """If this thread is on `core`, move it to another that it may use. Its affinity ends up unchanged."""
        if core != current_core() or core >= 8 * _MASK_BYTES:
            return
        mask = call(symbol("calloc"), _MASK_BYTES, 1, 0)
        if mask and call(symbol("sched_getaffinity"), 0, _MASK_BYTES, mask) & 0xFFFFFFFF == 0:
            allowed = words(mask)[core // 64]
            for bits in (allowed & ~(1 << core % 64), allowed):
                words(mask)[core // 64] = bits
                call(symbol("sched_setaffinity"), 0, _MASK_BYTES, mask)
        call(symbol("free"), mask, 0, 0)

else:

    @inlined
    def current_core() -> int:
        return 0

    @inlined
    def leave_core(core: int) -> None:
        """Other systems do not let a thread choose its core."""
