"""LLM kernel designs that run, check and cost themselves. `docs/api.md` lists the public names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kernelbook.errors import InputError

if TYPE_CHECKING:
    from kernelbook.catalogue import plan, tune
    from kernelbook.design.explanation import explain
    from kernelbook.design.running import run
    from kernelbook.fit.calibration import calibrate
    from kernelbook.logs.comparison import compare
    from kernelbook.logs.reading import read
    from kernelbook.models.estimation import estimate
    from kernelbook.models.gguf_file import load_weight
    from kernelbook.models.speedups import speedup
    from kernelbook.ops.flash_attn import flash_attn_ext
    from kernelbook.ops.mul_mat import mul_mat
    from kernelbook.ops.mul_mat_id import mul_mat_id
    from kernelbook.ops.weights import dequantize, quantize

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "calibrate",
    "compare",
    "dequantize",
    "estimate",
    "explain",
    "flash_attn_ext",
    "load_weight",
    "mul_mat",
    "mul_mat_id",
    "plan",
    "quantize",
    "read",
    "run",
    "speedup",
    "tune",
]

# Imported on first use, because JAX alone takes seconds.
_HOMES = {
    "calibrate": "kernelbook.fit.calibration",
    "compare": "kernelbook.logs.comparison",
    "dequantize": "kernelbook.ops.weights",
    "estimate": "kernelbook.models.estimation",
    "explain": "kernelbook.design.explanation",
    "flash_attn_ext": "kernelbook.ops.flash_attn",
    "load_weight": "kernelbook.models.gguf_file",
    "mul_mat": "kernelbook.ops.mul_mat",
    "mul_mat_id": "kernelbook.ops.mul_mat_id",
    "plan": "kernelbook.catalogue",
    "quantize": "kernelbook.ops.weights",
    "read": "kernelbook.logs.reading",
    "run": "kernelbook.design.running",
    "speedup": "kernelbook.models.speedups",
    "tune": "kernelbook.catalogue",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kernelbook' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
