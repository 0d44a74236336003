"""Attention over a cache of keys and values, and its latent form."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelbook.design.graph import ATTENTION, SMALL_OPS, Node, Rows, norm, small
from kernelbook.device import builds
from kernelbook.errors import InputError
from kernelbook.models.layers.block import Block, MicroBatch
from kernelbook.models.options import Options
from kernelbook.shapes import BLOCKS, F16, F32, FlashAttn, MulMat, SmallOp, is_quantised, round_up, row_bytes

PADDING = 256  # of the cache, and of the positions that attention covers
_OLD_UNFUSED_PADDING = 32
_LEAST_ROTATION = 64


def _head_bytes(cache_type: str, head_size: int) -> int:
    block, _ = BLOCKS[cache_type]
    if head_size % block:
        raise InputError(f"a {cache_type} cache needs heads in multiples of {block}, and these have {head_size}")
    return row_bytes(cache_type, head_size)


@dataclass(frozen=True)
class Attention(Block):
    heads: int
    kv_heads: int
    dk: int
    dv: int
    window: int = 0  # the tokens that one sees, or 0 for all
    chunked: bool = False  # the window does not slide: it starts again at each multiple of its size
    shares_cache: bool = False  # it reads an earlier layer's keys and values, and makes none
    head_norms: bool = False  # of q and of k
    sinks: bool = False
    softcap: float = 0.0
    max_bias: float = 0.0  # ALiBi's

    def ops(self, batch: MicroBatch) -> Iterator[Node]:
        cache = batch.options.cache
        key_rotation, value_rotation = self._rotations(batch.options)
        yield from self.products(batch, "attn_qkv", "attn_q", "attn_k", "attn_v")
        yield from self._positioned(batch, self.heads)
        yield from _rotated(batch, self.heads * self.dk, key_rotation)
        if not self.shares_cache:
            yield from self._positioned(batch, self.kv_heads)
            yield from _rotated(batch, self.kv_heads * self.dk, key_rotation)
            yield from _rotated(batch, self.kv_heads * self.dv, value_rotation)
            yield self._stored(batch, self.dk, cache.key)
            yield self._stored(batch, self.dv, cache.value)
        yield from self._attend(batch)
        yield from _rotated(batch, self.heads * self.dv, value_rotation)
        yield from self._output(batch)

    def _positioned(self, batch: MicroBatch, heads: int) -> Iterator[Node]:
        """The norm of each head, if there is one, and RoPE."""
        if self.head_norms:
            yield from norm(batch.tokens, self.dk, heads)
        yield small("rope", batch.tokens, self.dk, heads=heads)

    def _stored(self, batch: MicroBatch, head_size: int, cache_type: str) -> Node:
        moved = batch.tokens * self.kv_heads * (head_size * F32 + _head_bytes(cache_type, head_size))
        rows = Rows(batch.tokens, self.kv_heads, head_size, cache_type)
        return Node(SmallOp(moved, batch.tokens), ("set_rows",), SMALL_OPS, rows)

    def fused(self, batch: MicroBatch) -> FlashAttn:
        return FlashAttn(
            self.heads,
            self.kv_heads,
            batch.new,
            self.positions(batch),
            self.dk,
            self.dv,
            batch.sequences,
            sinks=self.sinks,
            max_bias=self.max_bias,
            logit_softcap=self.softcap,
            key_type=batch.options.cache.key,
            value_type=batch.options.cache.value,
        )

    def _attend(self, batch: MicroBatch) -> Iterator[Node]:
        if batch.options.flash_attn:
            yield Node(self.fused(batch), (ATTENTION,))
            return
        # Unfused, every score goes out to memory and comes back.
        cache = batch.options.cache
        kv = self.positions(batch)
        slices = (self.kv_heads, batch.sequences)
        repeat = (self.heads // self.kv_heads, 1)
        scores = small("kq_soft_max", batch.tokens, kv, heads=self.heads, gated=True)._replace(group=ATTENTION)
        yield Node(MulMat(kv, self.dk, batch.new, cache.key, batch=slices, repeat=repeat), ("kq",), ATTENTION)
        if self.softcap:
            yield from [scores._replace(names=("kq_softcap",))] * 3  # a scale, tanh and a scale
        yield scores
        yield Node(MulMat(self.dv, kv, batch.new, cache.value, batch=slices, repeat=repeat), ("kqv",), ATTENTION)
        yield small("cont", batch.tokens, self.heads * self.dv)  # the heads are put side by side

    def _output(self, batch: MicroBatch) -> Iterator[Node]:
        query = self.by_role.get("attn_q")
        query_holds_a_gate = query is not None and query.rows == 2 * self.heads * self.dk
        yield from self.products(batch, "attn_gate")
        if query_holds_a_gate or "attn_gate" in self.by_role:
            yield small("glu", batch.tokens, self.by_role["attn_output"].k)
        yield from self.products(batch, "attn_output")

    def _rotations(self, options: Options) -> tuple[int, int]:
        """The sizes of the Hadamard matrices that even out keys and values before they are quantised, or 0."""
        for_keys = for_values = 0
        if options.has(builds.ROTATED_CACHE):
            if is_quantised(options.cache.key) and self.dk % _LEAST_ROTATION == 0:
                for_keys = self.dk & -self.dk  # the largest power of two that divides it
            if is_quantised(options.cache.value) and self.dv % _LEAST_ROTATION == 0:
                for_values = _LEAST_ROTATION
        return for_keys, for_values

    def _first_in_view(self, position: int) -> int:
        """The earliest token that the one at `position` sees."""
        if not self.window:
            return 0
        if self.chunked:
            return position - position % self.window
        return max(position - self.window + 1, 0)

    def _room(self, tokens: int, options: Options) -> int:
        """Of so many tokens, those that the cache holds. A window's has room for a micro-batch beside it."""
        if self.window and options.has(builds.SHORT_WINDOW_CACHE):
            return min(tokens, round_up(self.window + options.micro_batch, PADDING))
        return tokens

    def positions(self, batch: MicroBatch) -> int:
        """How many positions of the cache attention covers."""
        options = batch.options
        if options.flash_attn and options.habits.skips_masked:
            middle = batch.cached - batch.new // 2  # the average token's own count
            return middle - self._first_in_view(middle - 1)
        first = 0
        if batch.depth and options.restores_depth and options.has(builds.RESTORED_DEPTH):
            first = self._first_in_view(batch.depth - 1)  # a saved state leaves out what is no longer in view
        padding = PADDING if options.flash_attn or options.has(builds.EQUAL_PADDING) else _OLD_UNFUSED_PADDING
        return round_up(self._room(batch.cached - first, options), padding)

    def value_bytes(self, options: Options) -> int:
        """Of one position."""
        return self.kv_heads * _head_bytes(options.cache.value, self.dv)

    def cached_positions(self, context: int, options: Options) -> int:
        """Of all the sequences."""
        return 0 if self.shares_cache else options.parallel * round_up(self._room(context, options), PADDING)

    def cache_bytes(self, context: int, options: Options) -> int:
        if self.shares_cache:
            return 0
        position = self.kv_heads * _head_bytes(options.cache.key, self.dk) + self.value_bytes(options)
        hadamard = sum(size * size * F32 for size in self._rotations(options))
        return self.cached_positions(context, options) * position + hadamard


def _rotated(batch: MicroBatch, width: int, size: int) -> Iterator[Node]:
    if size:
        yield Node(MulMat(size, size, batch.tokens * width // size), ("cache rotation",))


@dataclass(frozen=True)
class LatentAttention(Attention):
    """DeepSeek's: all heads' keys and values are projections of one short vector for each token.

    With `attn_k_b` and `attn_v_b`, those projections are applied to the query and to the result, so that the cache
    holds just that vector, as the key of a single head. With `attn_kv_b`, as in older files, it holds every head's.
    """

    @property
    def _caches_the_latent(self) -> bool:
        return "attn_k_b" in self.by_role

    def ops(self, batch: MicroBatch) -> Iterator[Node]:
        tokens = batch.tokens
        latent = self.by_role["attn_kv_a_mqa"].rows
        if "attn_q_a" in self.by_role:
            yield from self.products(batch, "attn_q_a")
            yield from norm(tokens, self.by_role["attn_q_a"].rows)
        yield from self.products(batch, "attn_q", "attn_q_b")
        yield from self.products(batch, "attn_kv_a_mqa")
        yield small("rope", tokens, latent)  # on a part of it
        yield from norm(tokens, latent)  # of the rest
        yield small("concat", tokens, latent)
        yield from self.products(batch, "attn_k_b", "attn_kv_b")
        yield from (small(name, tokens, self.dk, heads=self.heads) for name in ("rope", "concat"))  # the query
        if self._caches_the_latent:
            yield from self._over_the_latent(batch)
        else:
            yield from self._over_every_head(batch)
        yield from self._output(batch)

    def _over_the_latent(self, batch: MicroBatch) -> Iterator[Node]:
        yield self._stored(batch, self.dk, batch.options.cache.key)
        if not batch.options.flash_attn:  # the values are a part of the keys, and have to be transposed
            values = batch.sequences * self.positions(batch) * self.dv
            yield Node(SmallOp(2 * values * F16, self.dv), ("v_cont",), ATTENTION)
        yield from self._attend(batch)
        yield from self.products(batch, "attn_v_b")
        yield small("cont", batch.tokens, self.by_role["attn_output"].k)

    def _over_every_head(self, batch: MicroBatch) -> Iterator[Node]:
        cache = batch.options.cache
        key_rotation, value_rotation = self._rotations(batch.options)
        for _ in ("queries", "keys"):
            yield from _rotated(batch, self.heads * self.dk, key_rotation)
        for _ in ("values", "result"):
            yield from _rotated(batch, self.heads * self.dv, value_rotation)
        yield self._stored(batch, self.dk, cache.key)
        yield self._stored(batch, self.dv, cache.value)
        yield from self._attend(batch)

    def _rotations(self, options: Options) -> tuple[int, int]:
        for_keys, for_values = super()._rotations(options)
        return for_keys, 0 if self._caches_the_latent else for_values

    def value_bytes(self, options: Options) -> int:
        return 0 if self._caches_the_latent else super().value_bytes(options)
