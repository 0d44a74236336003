"""What the Hexagon kernels share: the ops that they take, the pull request's changes, and the thread that runs them."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

from kernelbook.chips.hexagon import layouts
from kernelbook.chips.hexagon.formats import untiled
from kernelbook.chips.hexagon.hardware import FLOATS, QUANTISED, SIDE, TILE_FLOPS, VTCM, from_dram
from kernelbook.chips.hexagon.layouts import Layout
from kernelbook.design.block import Block
from kernelbook.design.engine import Engine
from kernelbook.design.kernel import Kernel
from kernelbook.device.device import Device
from kernelbook.errors import InputError
from kernelbook.formulas.roofline import layout_refusal
from kernelbook.shapes import F32, FlashAttn, MulMat, MulMatId, ceil_div
from kernelbook.sim.buffers import Memory, Part
from kernelbook.sim.operands import Operand
from kernelbook.sim.steps import NO_WORK, Work

FEW_TOKENS = 4  # up to this, HVX is preferred
MOST_ROWS = 32768
_LARGEST_VTCM = 1 << 30
_POLLING_ARCH = 81


def unsupported(op: MulMat | MulMatId | FlashAttn) -> str | None:
    """Why the NPU has no kernel at all for an op, if it has none."""
    if isinstance(op, FlashAttn):
        return None if op.key_type == op.value_type == "f16" else "K and V must be f16"
    if layout_refusal(op):
        return layout_refusal(op)
    if op.weight_type not in (QUANTISED if isinstance(op, MulMatId) else QUANTISED + FLOATS):
        return f"it has no kernel for {op.weight_type} {'experts' if isinstance(op, MulMatId) else 'weights'}"
    if op.activation_type != "f32" and (op.weight_type, op.activation_type) != ("f16", "f16"):
        return f"it has no kernel for {op.weight_type} x {op.activation_type}"
    if isinstance(op, MulMat) and op.weight_type in QUANTISED:
        if max(op.parts or [op.rows]) > MOST_ROWS:
            return f"a quantised weight may have at most {MOST_ROWS:,} rows, which keeps output heads on the CPU"
        if op.slices > 1:
            return "a quantised product may not be batched"
    return None


def may_fuse(op: MulMat) -> bool:
    return op.weight_type in QUANTISED and op.tokens <= FEW_TOKENS and len(op.parts) <= 3 and not unsupported(op)


def joins(op: MulMat) -> bool:
    """Whether the backend fuses these products, if they fit: Q with a K and a V of equal rows, or an equal pair."""
    return may_fuse(op) and op.parts[-1] == op.parts[-2]


def changes(variant: str, device: Device) -> dict[str, bool]:
    """The pull request's changes, one by one, as a variant has them. `docs/chips.md` describes each."""
    after = variant == "after"
    polls = after and device.size("arch") >= _POLLING_ARCH
    return {
        "new_layout": after,
        "early_fetch": after,
        "q_by_dma": after,
        "hold_lock": after,
        "workers_poll": polls,
        "hmx_polls": polls or not after,
    }


class HexagonKernel(Kernel):
    MAY_OVERFLOW = True
    batched = True

    # `Npu` reads these. A kernel makes a choice of each one that matters to it.
    hold_lock = False
    workers_poll = False
    hmx_polls = False
    wait_dma = True
    wait_hmx = True

    def declines(self) -> str | None:
        has_sequences = isinstance(self.op, FlashAttn) and self.op.sequences > 1
        return "the backend leaves attention over several sequences to the CPU" if has_sequences else None

    def refusal(self) -> str | None:
        return unsupported(self.op)

    def follow_the_variant(self) -> None:
        """Set each of the pull request's changes that the kernel has and that the user left open."""
        for name, value in changes(self.variant, self.device).items():
            if name in self.CHOICES and getattr(self, name) is None:
                setattr(self, name, value)

    @property
    def threads(self) -> int:
        return self.device.size("threads")

    @property
    def vtcm_size(self) -> int:
        figure = self.device.figures["vtcm_size"]
        if figure.base > _LARGEST_VTCM:
            raise InputError(
                f"vtcm_size is {figure.value:,.0f} {figure.unit}, which no NPU has: did you mean that unit?"
            )
        return int(figure.base)

    def memories(self) -> list[Memory]:
        return [Memory(VTCM, self.vtcm_size, count=1)]

    def resident(self) -> int:
        """Where a kernel has several blocks, they are the HVX threads."""
        return self.threads

    def excess(self, layout: Layout) -> str | None:
        needed = layouts.total(layout)
        return f"it needs {needed:,} B, and VTCM holds {self.vtcm_size:,}" if needed > self.vtcm_size else None


def shared_out(units: int, threads: int) -> list[int]:
    """For each round, the threads that still have a unit. In round r, thread t takes unit t * rounds + r."""
    rounds = ceil_div(units, threads)
    return [ceil_div(units - round, rounds) for round in range(rounds)]


class Npu(Engine):
    """The NPU as the thread that runs an op sees it. A kernel's steps are the methods of a subclass.

    That thread is one of the HVX threads, and queues requests for the DMA and jobs for HMX. Whatever it starts comes
    after all that it has done or waited for, and after nothing else.
    """

    def __init__(self, block: Block, kernel: HexagonKernel) -> None:
        super().__init__(block, "HVX")
        self.kernel = kernel
        self.threads = kernel.threads
        self.dma = Engine(block, "DMA")
        self.hmx = Engine(block, "HMX")
        self.hmx_thread = Engine(block, "HMX thread")
        self.queues: defaultdict[str, deque[int]] = defaultdict(deque)  # the steps that it has yet to wait for
        self.seen: dict[str, int] = {}  # the latest step on each engine that it knows to have ended

    def work(self, kind: str, work: Work = NO_WORK, *, dram: float = 0, **step: Any) -> None:
        """Vector work. `work` is the busiest thread's, and `dram` the bytes that all of them move."""
        self.wait(*self.seen.values())
        self.seen = {"HVX": self.step(kind, work, traffic=from_dram(dram) if dram else NO_WORK, **step)}

    def fork(self, threads: int) -> None:
        """Start the other threads, which is quick only if they are polling."""
        if threads > 1:
            self.work("wake", {"poll" if self.kernel.workers_poll else "wake": 1})

    def lock_hmx(self) -> None:
        if not self.kernel.hold_lock:
            self.work("lock HMX", {"hmx_lock": 1})

    def queue_dma(self, kind: str, *, size: float, rows: int, together: int = 1, queue: str = "", **step: Any) -> None:
        """A request of `rows` descriptor rows. `size` is the bytes that all the threads' requests move.

        So many requests wait `together` for their first bytes. Each kind has a `queue`, unless another is named.
        """
        work = {"dma_request": 1 / together, "dma_row": rows}
        self.dma.wait(*self.seen.values())
        self.queues[queue or kind].append(self.dma.step(kind, work, traffic=from_dram(size), **step))

    def queue_hmx(self, kind: str, tiles: int, *, pipelined: bool, **step: Any) -> None:
        """A job of so many tile products. Only the old, unpipelined kernels drive HMX from this thread."""
        if pipelined or self.kernel.hold_lock:
            self.hmx_thread.wait(*self.seen.values())
            self.hmx.wait(self.hmx_thread.step("wake", {"poll" if self.kernel.hmx_polls else "wake": 1}))
        else:
            self.hmx.wait(*self.seen.values())
        self.queues[kind].append(self.hmx.step(kind, {"peak_rate": tiles * TILE_FLOPS}, **step))

    def wait_for(self, *queues: str) -> None:
        """The oldest request or job in each of these queues, if it has any."""
        for queue in queues:
            if self.queues[queue]:
                step = self.queues[queue].popleft()
                engine = self.block.pipeline.steps[step].engine
                if self.kernel.wait_dma if engine == "DMA" else self.kernel.wait_hmx:
                    self.seen[engine] = max(step, self.seen.get(engine, step))

    def store_tiles(self, tiles: Part, shape: tuple[int, int, int], into: Operand) -> None:
        """Widen HMX's results to f32, and write them to DRAM with ordinary vector stores."""
        rows, width = shape[0] * shape[1], shape[2]
        work = {"store_vector": ceil_div(rows, self.threads) * width / SIDE}
        self.work("store", work, dram=rows * width * F32, does=partial(untiled, shape), reads=[tiles], writes=[into])

    def in_turn(self, kinds: int | Sequence[Hashable]) -> Iterator[int]:
        """The rounds of a loop in which each waits for all that it starts, unless an override takes a wait away."""
        is_waited_for = self.kernel.wait_dma and self.kernel.wait_hmx
        return self.block.steady(kinds, looks_back=0 if is_waited_for else 1)

    def stream(self, queue: str, kinds: Sequence[Hashable], depth: int, fetch: Callable[[int], None]) -> Iterator[int]:
        """Fetch the first `depth` items now. Then give each as it arrives, and once it is used, refill its slot."""
        for item in range(min(depth, len(kinds))):
            fetch(item)
        refills = [None, *kinds[depth:], *[None] * depth]  # what each round fetches into the last round's slot

        def arrivals() -> Iterator[int]:
            for item in self.block.steady(list(zip(kinds, refills, strict=False)), looks_back=depth):
                if 0 < item <= len(kinds) - depth:
                    fetch(item - 1 + depth)
                self.wait_for(queue)
                yield item

        return arrivals()
