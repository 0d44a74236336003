"""Sharing a call's tasks among threads.

The tasks come in stages, and none starts before the last stage has ended. Each worker has its own run of a stage's
tasks, so that it reads memory in one stream and meets the same weights again in the next call. When it has done
those, it helps with the others' runs. So the caller alone can finish a call, however busy the other threads are.

A job is one *round* of all the stages. If any task returns 1, the call has another round, as a new job.
"""

import sys

from kernelbook.ops.cpu.native import call, exchange, fetch_add, inlined, peek, symbol, words

MOST_STAGES, MOST_WORKERS = 4, 64
_LINE = 8  # words
# The words of a job. It lives on the heap, since a helper may start after the call has returned.
FRAME, KERNEL, CORE, WORKERS, ROUND, AGAIN, TASKS = range(7)
_OWNERS, _JOINED, _DONE, REQUEST, _SEATS = 16, 17, 24, 32, 40
_NOTE = MOST_STAGES  # each worker's seat is a line, with how many of its tasks are taken in each stage, and this

# Waking a thread takes longer than a small op does. So a helper stays for a while after a job, at a line of the
# lobby, where the next caller leaves the job's address.
LOBBY_WORDS = _LINE * MOST_WORKERS
_EMPTY, _WAITING = 0, 1
_PATIENCE = 150  # times that it gives way: a few tenths of a millisecond
_LOOKS = 4000  # at a word before giving way once, which takes as long as a small task does
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_MASK_BYTES = 128


@inlined
def give_way() -> None:
    """Let a thread that is waiting for this core run."""
    call(symbol(_YIELD), 0, 0, 0)


# Linux often wakes a helper on the core of the thread that woke it, and leaves it there for milliseconds
# while another core idles. So the waker gives way once, and a helper that finds itself there moves off.
if sys.platform == "linux":

    @inlined
    def current_core() -> int:
        return call(symbol("sched_getcpu"), 0, 0, 0) & 0xFFFFFFFF

    @inlined
    def _leave_core(core: int) -> None:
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
    def _leave_core(core: int) -> None:
        """Other systems do not let a thread choose its core."""


@inlined
def new_job(workers: int) -> int:
    job = call(symbol("calloc"), _SEATS + _LINE * workers, 8, 0)
    if job:
        words(job)[WORKERS], words(job)[_OWNERS] = workers, 1
    return job


@inlined
def share(job: int, change: int) -> None:
    """Count an owner in or out. The last one frees the job."""
    if fetch_add(job + 8 * _OWNERS, change) + change == 0:
        call(symbol("free"), job, 0, 0)


@inlined
def note(job: int, worker: int) -> int:
    """The address of a word that starts at 0, and that is this worker's for the length of the call."""
    return job + 8 * (_SEATS + _LINE * worker + _NOTE)


@inlined
def _watch(address: int, old: int) -> None:
    """Wait a little for a word to change."""
    for _ in range(_LOOKS):
        if peek(address) != old:
            return
    give_way()


@inlined
def _wait_for(counter: int, count: int) -> None:
    seen = peek(counter)
    while seen < count:
        _watch(counter, seen)
        seen = peek(counter)


@inlined
def work(job: int, worker: int) -> None:
    """It returns when every task has ended."""
    workers, first = words(job)[WORKERS], 0
    for stage in range(MOST_STAGES):
        count, done = words(job)[TASKS + stage], 0
        for turn in range(workers if count else 0):
            seat = (worker + turn) % workers
            start, stop = -(-count * seat // workers), -(-count * (seat + 1) // workers)
            while start < stop:
                task = start + fetch_add(job + 8 * (_SEATS + _LINE * seat + stage), 1)
                if task >= stop:
                    break
                if call(words(job)[KERNEL], job, first + task, worker):
                    words(job)[AGAIN] = 1
                done += 1
        first += count
        if done:
            fetch_add(job + 8 * _DONE, done)
        _wait_for(job + 8 * _DONE, first)


@inlined
def hand_out(job: int, lobby: int, wanted: int) -> int:
    """Give the job to helpers that are waiting. Returns how many more are wanted."""
    for place in range(lobby, lobby + 8 * LOBBY_WORDS, 8 * _LINE):
        if not wanted:
            break
        if peek(place) == _WAITING:
            share(job, 1)
            if exchange(place, _WAITING, job):
                wanted -= 1
            else:
                share(job, -1)
    return wanted


@inlined
def helper(job: int, _: int, __: int) -> int:
    """What XLA's pool runs: one job, and then whichever others arrive soon."""
    lobby = symbol("kernelbook_lobby")
    while job != _WAITING:
        _leave_core(words(job)[CORE])
        place = lobby
        # It takes a place first, because the next call may come the moment that this one ends.
        while place < lobby + 8 * LOBBY_WORDS and not exchange(place, _EMPTY, _WAITING):
            place += 8 * _LINE
        work(job, fetch_add(job + 8 * _JOINED, 1) + 1)
        share(job, -1)
        if place == lobby + 8 * LOBBY_WORDS:
            break
        for _ in range(_PATIENCE):
            if peek(place) != _WAITING:
                break
            _watch(place, _WAITING)
        job = peek(place)
        while not exchange(place, job, _EMPTY):
            job = peek(place)
    return 0
