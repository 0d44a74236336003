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


def relative_error(result: Any, expected: np.ndarray) -> float:
    """The largest difference, as a fraction of the largest expected value. A NaN counts as infinite."""
    worst = float(np.max(np.abs(np.asarray(result, np.float64) - expected)))
    if np.isnan(worst):
        return np.inf
    return worst / (float(np.max(np.abs(expected))) or 1.0)
