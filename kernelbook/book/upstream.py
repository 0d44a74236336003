"""The upstream code that each listing follows, as permalinks. Nothing of that code is copied here."""

from typing import NamedTuple

from kernelbook.book.page import say
from kernelbook.errors import choose

_GGML = "https://github.com/ggml-org/ggml/blob"
_ET = f"{_GGML}/d99724f2b141fed9e1a9f402213506c081433465/src/ggml-et"
_VTCM = f"{_GGML}/f74b4ec9438003674f7167d5cf801f7c1fddbd24/src/ggml-hexagon"
_RX2 = f"{_GGML}/7b5288ac073d01b6d0b81c47246147dc80265e8f/src/ggml-hexagon"
_RDNA = (
    "https://github.com/AMD-Ecosystem/llama.cpp/blob/7891eb8313bfdac72e8678aa6e1bfb56e1c6ed08"
    "/ggml/src/ggml-cuda/mul_mat_f32_tall_skinny.cu"
)
_IRON = "https://github.com/atassis/IRON/blob/01b660075968b0be6faf78c269e47ed52cb4c7ea/iron/operators/gemv/design.py"
_VERIFIER = (
    "https://github.com/andrej/mlir-aie/blob/3ca0193cea9e2c39ec670a65f93e1dd43c969f22"
    "/lib/Dialect/AIEX/IR/AIEXDialect.cpp"
)
_NO_COMMIT = (
    "The pull request was not merged, and we read copies of its source whose commit is unknown, so we can give no "
    "permalink to the new kernel. A constant may differ from the build that was measured."
)


class Citation(NamedTuple):
    links: dict[str, str]  # by what is there
    difference: str  # where ours departs from it


CITATIONS = {
    "et dispatch": Citation(
        {"the old test of `ne[0]`": f"{_ET}/ggml-et-ops.cpp#L750-L755"},
        "Ours has both rules in one function, and makes the new threshold a choice.",
    ),
    "et gemv": Citation(
        {
            "the chunked kernel": f"{_ET}/et-kernels/src/mul_mat_f32.c#L10-L137",
            "its dot of a block": f"{_ET}/et-kernels/src/block_ops.h#L741-L768",
            "its atomic store": f"{_ET}/et-kernels/src/mul_mat_f32.c#L129-L132",
        },
        f"Ours takes no batched matmuls. {_NO_COMMIT}",
    ),
    "et serial": Citation(
        {"the serial kernel": f"{_ET}/et-kernels/src/mul_mat_f32_matrix_engine.c#L28-L155"},
        "Ours takes no batched matmuls. That minions do not share their loads is our assumption.",
    ),
    "et pipelined": Citation(
        {"the pull request": "https://github.com/ggml-org/llama.cpp/pull/26328/files"}, _NO_COMMIT
    ),
    "hexagon layout": Citation(
        {"the layout function": f"{_VTCM}/htp/matmul-ops.h#L337-L449"},
        "Ours also gives the old layout, which upstream spread over the host and the NPU.",
    ),
    "hexagon solver": Citation(
        {
            "the search for a chunk": f"{_VTCM}/htp/matmul-ops.h#L112-L185",
            "the host's loop around it": f"{_VTCM}/ggml-hexagon.cpp#L2193-L2354",
        },
        "Ours costs all the widths at once, as arrays.",
    ),
    "hexagon product": Citation(
        {
            "the plain matmul": f"{_VTCM}/htp/matmul-ops.c#L2306-L2531",
            "the grouped f16 one": f"{_VTCM}/htp/matmul-ops.c#L2591-L2726",
            "that of experts": f"{_VTCM}/htp/matmul-ops.c#L2824-L2970",
        },
        "Ours has the unpipelined loops, which the last two use, in the same file. It fetches the grouped matmul's "
        "second chunk from the right row, and refuses f16 activations, which upstream reads as f32.",
    ),
    "hexagon attention": Citation(
        {
            "attention on HMX": f"{_VTCM}/htp/flash-attn-ops.c#L1521-L1995",
            "its softmax": f"{_VTCM}/htp/flash-attn-ops.c#L902-L1225",
        },
        "Ours does not cost a mask that differs by head.",
    ),
    "hexagon faults": Citation(
        {
            "the second fetch": f"{_VTCM}/htp/matmul-ops.c#L2676-L2680",
            "the mask's threshold": f"{_VTCM}/htp/flash-attn-ops.c#L1051-L1053",
        },
        "We read both faults there, and ran them in our reconstruction. Neither was run on a device.",
    ),
    "rdna dispatch": Citation(
        {"the predicate": f"{_RDNA}#L169-L190", "the four launches": f"{_RDNA}#L192-L233"},
        "Ours has an override that lifts the test of the shape.",
    ),
    "rdna kernel": Citation(
        {
            "the double-buffered kernel": f"{_RDNA}#L92-L132",
            "the one with a single buffer": f"{_RDNA}#L137-L160",
            "their loop over the weight": f"{_RDNA}#L35-L85",
            "the lane tree": f"{_RDNA}#L11-L28",
        },
        "Ours is one body for both. It cannot split the rows among blocks, which no launch of upstream does either.",
    ),
    "aie descriptors": Citation(
        {"`split_run` and `coalesced_tap`": _IRON, "the compiler's limits": f"{_VERIFIER}#L132-L237"},
        "That is a later revision in the author's fork. Ours keeps the pull request's own bound on a stride, which is "
        "half as large.",
    ),
    "aie body": Citation(
        {"`core_body` and `sequence`": _IRON},
        "Ours leaves out what that later revision added: groups of batches, quantised weights and fused activations.",
    ),
    "rx2 sums": Citation(
        {
            "the single sum": f"{_RX2}/htp/hvx-reduce.h#L30-L45",
            "the paired sum from v79": f"{_RX2}/htp/hvx-reduce.h#L49-L58",
            "up to v75": f"{_RX2}/htp/hvx-reduce.h#L75-L84",
        },
        "Ours has both in one function. The first version, shown further down, is not in that commit.",
    ),
    "rx2 attention": Citation(
        {
            "the single dot": f"{_RX2}/htp/flash-attn-ops.c#L27-L72",
            "the paired dot": f"{_RX2}/htp/flash-attn-ops.c#L75-L133",
            "a thread's loop": f"{_RX2}/htp/flash-attn-ops.c#L264-L610",
            "the switch that turns attention on": f"{_RX2}/ggml-hexagon.cpp#L1797",
        },
        "The count of operations in our softmax is an estimate.",
    ),
    "rx2 product": Citation(
        {"the dot of two Q4_0 rows": f"{_RX2}/htp/matmul-ops.c#L378-L472"},
        "Our count of the operations in its inner loop is an estimate.",
    ),
}


def cite(listing: str) -> None:
    """Show the upstream lines that a listing follows, and where ours differs."""
    citation = CITATIONS[choose("listing", listing, CITATIONS)]
    links = ", ".join(f"[{what}]({address})" for what, address in citation.links.items())
    say(f"*Upstream:* {links}. {citation.difference}")
