"""llama.cpp's CPU backend. An op's arithmetic hides the memory, or the other way round, and then the threads meet."""

from dataclasses import replace
from functools import lru_cache
from math import inf
from typing import Literal, NamedTuple

from kernelbook.design.dispatch import Chain, Formula
from kernelbook.design.plan import Cost
from kernelbook.design.preparing import Request
from kernelbook.device import builds
from kernelbook.device.backends import Architecture, architecture_of, common
from kernelbook.device.cpu import cores_of
from kernelbook.device.device import Chip
from kernelbook.device.hardware import FALLBACK
from kernelbook.formulas.roofline import peak_of
from kernelbook.formulas.work import Costs, added, expert_by_expert
from kernelbook.shapes import BLOCKS, F16, FlashAttn, MulMat, MulMatId, Recurrence, is_quantised, round_up

_GROUP = 4  # tokens, in a tile of a repacked weight
_TILED_FROM = 8  # tokens, for the other types
_SUPER_BLOCK = 256  # values, in the K-quants and IQ-quants, which are those that can be tiled
_AMX_GROUP = 16
_ATTENTION_TILE = 64
_AMX_TYPES = ("q4_0", "q4_1", "q8_0", "q4_k", "q5_k", "q6_k", "iq4_xs")
_LLAMAFILE_TYPES = {"x86": ("q4_0", "q5_0", "q8_0", "iq4_nl"), "arm": ("q4_0", "q8_0")}
ProductKernel = Literal["dot", "llamafile", "tile", "amx"]


class Cpu(NamedTuple):
    facts: Architecture
    build: int

    def kernel_for(self, type: str, tokens: int, is_an_expert: bool) -> ProductKernel:
        """A dot product decodes the weight again for each token. The others share that among several."""
        maker = self.facts.maker or "x86"
        if tokens == 1:
            return "dot"
        if self.facts.amx and self.build >= builds.AMX and type in _AMX_TYPES and not is_an_expert:
            return "amx"
        if self.build >= builds.REPACKED[maker].get(type, inf):
            return "tile" if tokens >= _GROUP and not is_an_expert else "dot"
        values, _ = BLOCKS[type]
        if values == _SUPER_BLOCK and maker == "x86" and self.build >= builds.TILED_K_QUANTS and tokens >= _TILED_FROM:
            return "tile"
        return "llamafile" if (values == 1 or type in _LLAMAFILE_TYPES[maker]) and not is_an_expert else "dot"


def _arithmetic(op: MulMat, cpu: Cpu, is_an_expert: bool = False) -> Costs:
    kernel = cpu.kernel_for(op.weight_type, op.tokens, is_an_expert)
    of_a_token = op.flops / op.tokens
    decoding = common().cpu_decoding.get(op.weight_type, 1)
    as_f16 = F16 * op.rows * op.k * op.slices
    if kernel == "dot":
        return {"vector_rate": op.flops * decoding}
    if kernel == "amx":
        return {"amx_rate": of_a_token * round_up(op.tokens, _AMX_GROUP), "unpack_bandwidth": as_f16 * decoding}
    if kernel == "llamafile":
        rate = "llamafile_rate" if is_quantised(op.weight_type) else "float_rate"
        return {rate: op.flops, "convert_bandwidth": as_f16}
    left_over = op.tokens % _GROUP
    return {
        "fallback_rate": of_a_token * (op.tokens - left_over) / cpu.facts.integer_gain,
        "vector_rate": of_a_token * left_over * decoding,
        "convert_bandwidth": as_f16,
    }


def _product(op: MulMat | MulMatId, cpu: Cpu) -> Costs:
    converting: Costs = {"small_op_bandwidth": op.bytes - op.weight_bytes}
    if isinstance(op, MulMat):
        return added(_arithmetic(op, cpu), converting)
    return added(expert_by_expert(op, lambda one: _arithmetic(one, cpu, is_an_expert=True)), converting)


def _attention(op: FlashAttn, cpu: Cpu) -> Costs:
    """A query at a time, unless there are enough for a tile."""
    has_tiles = cpu.build >= builds.CPU_TILED_ATTENTION and not is_quantised(op.key_type)
    if has_tiles and op.tokens >= _ATTENTION_TILE:
        # Threads cut the tokens where they please, which leaves about one tile's worth empty.
        return {"attention_rate": op.flops * (1 + _ATTENTION_TILE / op.tokens)}
    return {"decode_attention_rate": op.flops, "softmax_rate": op.sequences * op.heads * op.tokens * op.kv}


def stock(request: Request) -> Cost:
    op, device = request.op, request.device
    cpu = Cpu(architecture_of(device.chip or Chip()), builds.build_of(device))
    label: str
    match op:
        case MulMat() | MulMatId():
            label = cpu.kernel_for(op.weight_type, op.tokens, isinstance(op, MulMatId))
            work, read = _product(op, cpu), op.weight_bytes
        case FlashAttn():
            label, work, read = "attention", _attention(op, cpu), op.cache_bytes
        case Recurrence():
            label, work, read = "scan", {"recurrence_rate": op.flops, "small_op_bandwidth": op.bytes}, 0
        case _:
            label, work, read = "small", {"small_op_bandwidth": op.bytes}, 0

    constants = common().constants
    cores = cores_of(device)
    threads = device.threads or cores
    busy = min(threads, cores)  # a core's second thread finds its units taken
    # The parameters are for all the cores. The more of them work, the lower their clock and the more they wait.
    alone = cores / busy
    crowd = busy / constants.usual_threads
    barrier = (threads / constants.usual_threads) ** constants.barrier_exponent
    return Cost(
        f"the cpu backend picks its {label} kernel, whose costs are fitted to models' rates",
        launch={"launch": barrier},
        setup={"stall_bandwidth": read * alone * crowd**constants.stall_exponent} if read else {},
        work={name: amount * alone * crowd**constants.clock_exponent for name, amount in work.items() if amount},
        traffic={"fallback_bandwidth": read, "core_bandwidth": read * alone, peak_of(op, device): op.flops},
        label=label,
    )


@lru_cache(maxsize=8)
def under(chain: Chain) -> Chain:
    """The design, with the backend in place of its plain roofline."""
    links = [Formula(FALLBACK, stock) if link.name == FALLBACK else link for link in chain.links]
    return replace(chain, links=links, habits=chain.habits._replace(affinity=common().constants.routing_affinity))
