"""The ops in float64 NumPy: slow, plain, and the judge of every other version."""

from typing import Any

import numpy as np

_ROWS_AT_ONCE = 1024  # keeps the float64 copy of a large weight small


def mul_mat(w: Any, x: Any) -> np.ndarray:
    """(..., rows, k), (..., tokens, k) -> (..., tokens, rows). Neighbouring slices of x share a slice of w."""
    w, x = np.asarray(w), np.asarray(x, np.float64)
    rank = max(w.ndim, x.ndim)
    w, x = (a.reshape((1,) * (rank - a.ndim) + a.shape) for a in (w, x))
    out = np.empty((*x.shape[:-1], w.shape[-2]))
    for index in np.ndindex(x.shape[:-2]):
        shared = w[tuple(i // (x.shape[axis] // w.shape[axis]) for axis, i in enumerate(index))]
        for first in range(0, len(shared), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            out[index][:, rows] = x[index] @ shared[rows].astype(np.float64).T
    return out


def mul_mat_id(w: Any, x: Any, ids: Any) -> np.ndarray:
    w, x = np.asarray(w, np.float64), np.asarray(x, np.float64)
    out = np.empty((*np.shape(ids), w.shape[1]))
    for (token, slot), expert in np.ndenumerate(ids):
        out[token, slot] = w[expert] @ x[token, slot % x.shape[1]]
    return out


def flash_attn_ext(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    scale: float | None = None,
    max_bias: float = 0.0,
    logit_softcap: float = 0.0,
    sinks: Any = None,
) -> np.ndarray:
    """One head at a time, with all of its scores in memory."""
    batched = np.ndim(q) == 4
    q, k, v = (np.array(a, np.float64, ndmin=4) for a in (q, k, v))
    sequences, heads, tokens, dk = q.shape
    mask = np.array(np.zeros((tokens, k.shape[2])) if mask is None else mask, np.float64, ndmin=4)
    power = 1 << (heads.bit_length() - 1)
    out = np.zeros((sequences, tokens, heads, v.shape[3]))
    for s, h in np.ndindex(sequences, heads):
        shared = s // (sequences // len(k)), h // (heads // k.shape[1])
        scores = q[s, h] @ k[shared].T * (dk**-0.5 if scale is None else scale)
        if logit_softcap:
            scores = logit_softcap * np.tanh(scores / logit_softcap)
        slope = 2 ** (-max_bias * ((h + 1) / power if h < power else (2 * (h - power) + 1) / (2 * power)))
        scores += slope * mask[s % len(mask), h % mask.shape[1], :tokens]
        logits = np.column_stack([scores, np.full(tokens, -np.inf if sinks is None else sinks[h])])
        live = logits.max(axis=1) != -np.inf
        weights = np.exp(logits[live] - logits[live].max(axis=1, keepdims=True))
        out[s, live, h] = weights[:, :-1] @ v[shared] / weights.sum(axis=1, keepdims=True)
    return out if batched else out[0]


def relative_error(result: Any, expected: np.ndarray) -> float:
    """The largest difference, as a fraction of the largest expected value. A NaN counts as infinite."""
    worst = float(np.max(np.abs(np.asarray(result, np.float64) - expected)))
    if np.isnan(worst):
        return np.inf
    return worst / (float(np.max(np.abs(expected))) or 1.0)


def nmse(result: Any, expected: np.ndarray) -> float:
    """ggml's measure: the sum of squared differences over the sum of squares. A NaN counts as infinite."""
    with np.errstate(all="ignore"):
        error = float(np.sum((np.asarray(result, np.float64) - expected) ** 2) / (np.sum(expected**2) or 1.0))
    return np.inf if np.isnan(error) else error
