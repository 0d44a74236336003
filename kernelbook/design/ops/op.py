"""`Op`: a user's op, as a JAX function with the shapes and types of its operands."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kernelbook.design.origin import KernelError, blaming_the_author, blaming_the_caller, defined_at
from kernelbook.errors import InputError, choose, require_count, unknown
from kernelbook.shapes import BLOCKS, BigOp, is_integer
from kernelbook.sim.buffers import size_of
from kernelbook.sim.operands import Steering, Tensor

if TYPE_CHECKING:
    from kernelbook.design.ops.function import Traced

Size = Any  # an extent, the name of one, or a function of settings
_SETTINGS = (int, float, str, np.number, np.bool_)
_FORMS = "a shape, as in (8, 4096); a shape and a type, as in ((8, 4096), 'q4_0'); or an array of sample values"


class _Stated(NamedTuple):
    """An operand as it was given."""

    sizes: tuple[Size, ...]
    type: str  # or the name of a setting
    sample: np.ndarray | Callable[..., Any] | None = None


class Op(BigOp):
    """`function` is the reference, and gives the FLOPs. Each other keyword is an operand or a setting.

    An operand is a shape, a shape and a type, or those and sample values. A setting is a number or a text, which
    a shape or a type may name. `results` gives the types of the results, and `replaces` names ops of a model.
    Operands and settings can be read on the op, as in `op.x.shape` and `op.tokens`.
    """

    def __init__(
        self, function: Callable[..., Any], /, *, replaces: str | Iterable[str] = (), results: Any = None, **given: Any
    ) -> None:
        with blaming_the_caller():
            if not callable(function):
                raise InputError(f"an op starts with its JAX function, and not with {function!r:.60}")
            for name in given.keys() & {*dir(Op), *_OF_EVERY_OP}:
                raise InputError(f"every op already has a {name}: choose another name")
            for name in given.keys() & {"result", "replace", "replaced"}:
                raise unknown("keyword", name, ["results", "replaces"])
            self.function = function
            self.replaces = tuple(str(name).strip().lower() for name in _as_list(replaces))
            self._result_types = None if results is None else _as_list(results)
            self.settings = {name: _plain(one) for name, one in given.items() if isinstance(one, _SETTINGS)}
            operands = {name: _stated(name, one) for name, one in given.items() if name not in self.settings}
            self._stated = _with_named_arrays(_in_its_order(function, operands, self.settings), self.settings)
            self._work_out()

    def _work_out(self) -> None:
        from kernelbook.design.ops.function import traced  # it needs JAX, which reading a device does not
        from kernelbook.design.ops.replaced import replaced_by

        inputs = [_tensor(name, stated, self.settings) for name, stated in self._stated.items()]
        types = self._result_types and [self.settings.get(type, type) for type in self._result_types]
        self.traced: Traced = traced(self.call, inputs, types)
        self.tensors = {tensor.name: tensor for tensor in self.traced.tensors}
        samples = (one.steering.values().tobytes() for one in inputs if one.steering)
        sizes = (stated.sizes for stated in self._stated.values())
        self._key: Hashable = self.function, str(self), self.replaces, *self.settings.items(), *sizes, *samples
        self.stock = replaced_by(self.traced, self.replaces, self.settings)

    def call(self, *operands: Any) -> Any:
        """The function, with the settings that it takes."""
        bound = inspect.signature(self.function).bind_partial()
        values = self.settings | dict(zip(self._stated, operands, strict=True))
        bound.arguments.update({name: values[name] for name in bound.signature.parameters if name in values})
        return self.function(*bound.args, **bound.kwargs)

    def resized(self, **settings: Any) -> "Op":
        """The same op with other values for some of its settings."""
        with blaming_the_caller():
            for name in settings.keys() - self.settings.keys():
                raise unknown("setting", name, self.settings, "A shape may name its sizes, as in ('tokens', 4096).")
            return self.with_settings({name: _plain(one) for name, one in settings.items()})

    def with_settings(self, settings: Mapping[str, Any]) -> "Op":
        return self._changed({**self.settings, **settings}, self._stated) if settings else self

    @property
    def sizes(self) -> dict[Size, int]:
        """Those that its shapes name. If they name none, equal extents count as one size."""
        sizes = dict.fromkeys(size for stated in self._stated.values() for size in stated.sizes)
        names = (name for size in sizes for name in (_wanted_by(size) if callable(size) else [size]))
        named = {name: self.settings[name] for name in names if isinstance(name, str)}
        return named or {size: size for size in sizes if not callable(size)}

    def with_size(self, size: Size, extent: int) -> "Op":
        if isinstance(size, str):
            return self.with_settings({size: extent})
        stated = {
            name: one._replace(sizes=tuple(extent if own == size else own for own in one.sizes))
            for name, one in self._stated.items()
        }
        return self._changed(self.settings, stated)

    def _changed(self, settings: dict[str, Any], stated: dict[str, _Stated]) -> "Op":
        other = copy(self)
        other.settings, other._stated = settings, stated
        with blaming_the_author():
            other._work_out()
        return other

    def is_like(self, other: "Op") -> bool:
        """Whether they differ at most in their shapes, types and settings. A cell that is run again makes a new op."""
        return (_code_of(self.function), *self._stated) == (_code_of(other.function), *other._stated)

    @property
    def name(self) -> str:
        name = getattr(_unwrapped(self.function), "__name__", "")
        return name if name.isidentifier() else "+".join(self.replaces) or "op"

    @property
    def flops(self) -> int:
        return self.traced.flops

    @property
    def bytes(self) -> int:
        """What the function uses of each operand, and each result, once."""
        return round(sum(tensor.size for tensor in self.tensors.values()))

    @property
    def is_narrow(self) -> bool:
        return any(self.tensors[one.weight].type != "f32" for one in self.traced.products if one.weight)

    def __getattr__(self, name: str) -> Any:
        known = vars(self).get("tensors", {}) | vars(self).get("settings", {})
        if name not in known:
            raise AttributeError(f"the op has no {name}: its operands and settings are {', '.join(known)}")
        return known[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        def spelt(tensor: Tensor) -> str:
            return f"{tensor.name} {'x'.join(map(str, tensor.shape))} {tensor.type}"

        operands = ", ".join(spelt(self.tensors[name]) for name in self._stated)
        results = ", ".join(spelt(tensor) for tensor in self.tensors.values() if tensor.is_result)
        return f"{self.name}({operands}; {results})"


_OF_EVERY_OP = ("function", "settings", "tensors", "traced", "stock", "self", "block")


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _plain(setting: Any) -> Any:
    return setting.item() if isinstance(setting, np.generic) else setting


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.func) if isinstance(function, partial) else inspect.unwrap(function)


def _code_of(value: Any, depth: int = 3) -> Any:
    """Of a function, with what it holds. Those that one factory makes differ only in that."""
    if isinstance(value, partial):
        return _code_of(value.func, depth), repr(value.args), repr(value.keywords)
    function = inspect.unwrap(value) if callable(value) else value
    if not (inspect.isfunction(function) and depth):
        return repr(value)
    return function.__code__, *(_code_of(cell.cell_contents, depth - 1) for cell in function.__closure__ or ())


def _stated(name: str, given: Any) -> _Stated:
    if hasattr(given, "__array__"):
        array = np.array(given, ndmin=1)
        of_floats = {"float16": "f16", "bfloat16": "bf16"}.get(array.dtype.name, "f32")
        return _Stated(array.shape, "i32" if array.dtype.kind in "iub" else of_floats, array)
    parts: list[Any] = list(given) if isinstance(given, tuple | list) else [None]
    if not (parts and isinstance(parts[0], tuple | list)):
        parts = [given, "f32"]
    shape, type, sample = [*parts, None, None][:3]
    if not (isinstance(shape, tuple | list) and shape and isinstance(type, str) and len(parts) <= 3):
        raise InputError(f"the operand {name} is {_FORMS}, and not {given!r:.60}")
    return _Stated(tuple(shape), type, sample if sample is None or callable(sample) else np.array(sample))


def _in_its_order(function: Any, operands: dict[str, _Stated], settings: Mapping[str, Any]) -> dict[str, _Stated]:
    parameters = inspect.signature(function).parameters
    about = f"the function ({defined_at(_unwrapped(function)) or function})"
    for name in operands.keys() - parameters.keys():
        raise unknown(f"parameter of {about}:", name, parameters)
    for name, parameter in parameters.items():
        is_optional = parameter.default is not parameter.empty or "VAR" in parameter.kind.name
        if not (is_optional or name in operands or name in settings):
            raise InputError(f"{about} takes {name}, so give its shape, as in {name}=(8, 4096), or its value")
    if not operands:
        raise InputError(f"an op needs an operand, which is {_FORMS}")
    return {name: operands[name] for name in parameters if name in operands}


def _with_named_arrays(operands: dict[str, _Stated], settings: Mapping[str, Any]) -> dict[str, _Stated]:
    """An array has no way to name its sizes, so an axis takes the one name that has its extent."""
    names = {size for one in operands.values() for size in one.sizes if isinstance(size, str)}

    def named(extent: Size) -> Size:
        fitting = [name for name in names if settings.get(name) == extent]
        return fitting[0] if len(fitting) == 1 else extent

    def is_an_array(one: _Stated) -> bool:
        return isinstance(one.sample, np.ndarray) and one.sizes == one.sample.shape

    return {
        name: one._replace(sizes=tuple(map(named, one.sizes))) if is_an_array(one) else one
        for name, one in operands.items()
    }


def _tensor(name: str, stated: _Stated, settings: Mapping[str, Any]) -> Tensor:
    try:
        shape = tuple(_extent(size, settings) for size in stated.sizes)
        type = choose("type", settings.get(stated.type, stated.type), BLOCKS)
        size_of(shape, type)
        sample = _sample(stated.sample, shape, type, settings)
    except KernelError:
        raise
    except InputError as error:
        raise InputError(f"the operand {name}: {error}") from None
    steering = None if sample is None else Steering(lambda: sample)
    return Tensor(name, shape, type, steering=steering, sizes=stated.sizes)


def _extent(size: Any, settings: Mapping[str, Any]) -> int:
    if isinstance(size, str) and size.lower() in BLOCKS and size not in settings:
        raise InputError(f"a shape and a type are a pair, as in ((8, 4096), {size!r})")
    if isinstance(size, str) and not size.isidentifier():
        raise InputError(f"{size!r} is no name: a size that follows from others is as in `lambda tokens: tokens + 3`")
    if isinstance(size, str) and size not in settings:
        raise InputError(f"its shape names {size}, so give that a value, as in {size}=4096")
    extent = settings[size] if isinstance(size, str) else size
    if callable(extent):
        extent = _of_the_settings(extent, settings)
    require_count(size if isinstance(size, str) else "each size", extent)
    return int(extent)


def _wanted_by(function: Callable[..., Any]) -> list[str]:
    return [one.name for one in inspect.signature(function).parameters.values() if one.default is one.empty]


def _of_the_settings(function: Callable[..., Any], settings: Mapping[str, Any]) -> Any:
    for name in {*_wanted_by(function)} - settings.keys():
        raise unknown("setting for its function:", name, settings)
    return function(*(settings[name] for name in _wanted_by(function)))


def _sample(given: Any, shape: tuple[int, ...], type: str, settings: Mapping[str, Any]) -> np.ndarray | None:
    """A fixed array may be cut. To repeat it would be to invent ids or positions."""
    is_whole_numbers = is_integer(type)
    if given is None and is_whole_numbers:
        raise InputError(f"whole numbers cannot be guessed, so give sample values, as in ({shape}, {type!r}, values)")
    if given is None:
        return None
    if callable(given):
        sample = np.array(_of_the_settings(given, settings))
    else:
        sample = given[tuple(slice(extent) for extent in shape[: given.ndim])]
    if sample.shape != shape:
        hint = "" if callable(given) else ". To let it grow, give them as a function, such as `lambda tokens: ...`"
        raise InputError(f"its sample values have the shape {sample.shape}, and it has {shape}{hint}")
    if is_whole_numbers and sample.dtype.kind not in "iub":
        raise InputError(f"it is {type}, and its sample values are {sample.dtype}")
    sample = sample.astype(np.int32 if is_whole_numbers else np.float32)
    sample.flags.writeable = False
    return sample
