"""From the names and files that a user gives to a device and a design, and the calls that take those."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelbook import files
from kernelbook.chips.aie import hardware as aie
from kernelbook.chips.et import hardware as et
from kernelbook.chips.hexagon import hardware as hexagon
from kernelbook.chips.rdna import hardware as rdna
from kernelbook.design.dispatch import Chain, Design, Formula, Overlay, planned
from kernelbook.design.kernel import Kernel, stated_op
from kernelbook.design.ops.op import Op
from kernelbook.design.origin import KernelError, blaming_the_author
from kernelbook.design.plan import VARIANTS, Plan, packs_of
from kernelbook.device.backends import BACKENDS, FITTED_BACKENDS, backend_of, backends_of
from kernelbook.device.datasheets import is_datasheet
from kernelbook.device.device import Device
from kernelbook.device.device_files import bundled_devices, device_file, read_device, told_apart
from kernelbook.device.hardware import FALLBACK, OF_A_GPU
from kernelbook.device.resolving import resolve, with_defaults
from kernelbook.errors import InputError, choose, unknown
from kernelbook.formulas import cpu, roofline, stock
from kernelbook.shapes import AnyOp
from kernelbook.spelling import parse_op

if TYPE_CHECKING:
    from kernelbook.design.suite import Verification
    from kernelbook.design.tuning import Ranking

# What each bundled design asks of a device file. Its kernels need JAX, and so wait for `chain_of`.
HARDWARE = {
    "et": et.HARDWARE,
    "hexagon-vtcm": hexagon.HARDWARE,
    "hexagon-rx2": hexagon.WITHOUT_HMX,
    "rdna": rdna.HARDWARE,
    "aie": aie.HARDWARE,
    FALLBACK: roofline.HARDWARE,
}
ENTRY_POINTS = "kernelbook.designs"

DeviceLike = Device | str | os.PathLike[str]
DesignLike = Any  # a name, "module:NAME", a subclass of Kernel, a Design, or None for the device's own


def chain_of(name: str, build: int | None = None) -> Chain:
    """A bundled design, in a build of llama.cpp if it follows those."""
    match name:
        case "et":
            from kernelbook.chips.et.design import DESIGN
        case "rdna":
            from kernelbook.chips.rdna.design import DESIGN
        case "aie":
            from kernelbook.chips.aie.design import DESIGN
        case "hexagon-rx2":
            from kernelbook.chips.hexagon_rx2.design import DESIGN
        case "hexagon-vtcm":
            from kernelbook.chips.hexagon.design import in_build

            return in_build(build)
        case _:
            return roofline.DESIGN
    return DESIGN


def bundled(design: str, kernel: str) -> type[Kernel]:
    """The class of a bundled kernel, to read or to subclass: `bundled("hexagon-vtcm", "hmx-pipe")`."""
    chain = chain_of(choose("design", design, HARDWARE))
    name = choose("kernel", kernel, chain.kernel_names)
    found = next(link for link in chain.all_links if link.name == name)
    if isinstance(found, Formula):
        raise InputError(f"{name} is a formula, which has no steps to inherit: subclass Kernel")
    return found


def load_device(device: DeviceLike, design: DesignLike = None, backend: str | None = None) -> Device:
    """A bundled device by name, or a TOML file, checked against what its own design needs.

    With a `design`, it also gets defaults for the parameters that this reads.
    """
    backend = None if backend is None else choose("backend", backend, BACKENDS)
    if not isinstance(device, Device):
        path = device_file(device)
        device = _loaded(path, "" if is_datasheet(path) else files.read_text(path), backend)
    elif backend not in (None, backend_of(device)):
        raise InputError(f"{device.name} is loaded already, and not for {backend}: give its name or its file")
    chain = None if design is None else design_of(device, design)
    return _equipped(device, chain) if isinstance(chain, Overlay) else device


def load_devices(
    given: DeviceLike | Iterable[DeviceLike], design: DesignLike = None, backend: str | None = None
) -> list[Device]:
    """One device, a list, names with commas between them, or "all" the bundled ones that have the backend."""
    names: list[DeviceLike]
    if isinstance(given, str) and not os.path.exists(os.path.expanduser(given)):
        names = [name.strip() for name in given.split(",") if name.strip()] if "," in given else [given]
        if given.strip().lower() == "all":
            names = [*_with_the_backend(backend)]
    else:
        names = list(given) if isinstance(given, Iterable) and not isinstance(given, Device | str) else [given]
    if not names:
        raise InputError(f"{given!r} names no device")
    keys = [name if isinstance(name, Device) else device_file(name) for name in names]
    return told_apart({key: load_device(name, design, backend) for key, name in zip(keys, names, strict=True)})


def _with_the_backend(backend: str | None) -> list[str]:
    """Those that have any, if none is named."""
    wanted = set(BACKENDS) if backend is None else {choose("backend", backend, BACKENDS)}
    return [name for name, path in bundled_devices().items() if wanted & {*backends_of(read_device(path))}]


@lru_cache(maxsize=128)
def _loaded(path: Path, text: str, backend: str | None) -> Device:
    """`text` is here so that an edit is seen."""
    device = read_device(path)
    try:
        return resolve(device, HARDWARE, backend)
    except InputError as error:
        raise InputError(str(error) if path in bundled_devices().values() else f"{path}: {error}") from None


@lru_cache(maxsize=64)
def _equipped(device: Device, chain: Overlay) -> Device:
    equipped = with_defaults(device, chain.hardware, chain.design.defaults())
    # A kernel may well have its own warp_size, which then hides the device's from overrides.
    clashes = (chain.own_choices.keys() & equipped.figures.keys()) - {*OF_A_GPU, "clock"}
    if clashes:
        raise KernelError(f"the choice {min(clashes)} of {chain.name} has the name of a parameter of {device.name}")
    return equipped


def is_bundled(design: DesignLike) -> bool:
    return design is None or (isinstance(design, str) and design.strip().lower() in HARDWARE)


def _on(device: Device, name: str) -> Chain:
    """A bundled design, as the device's build has it, and over the formulas of the device's backend if that has any."""
    chain = chain_of(name, device.build if device.backend else None)
    if device.backend not in FITTED_BACKENDS or not chain.hardware.falls_back:
        return chain
    if device.backend == "cpu":
        return cpu.under(chain)
    # The backend's formulas need the chip's own count of workers and size of cache, whichever design is asked for.
    return stock.under(chain, device, HARDWARE[device.design.lower() if name == FALLBACK else name])


def design_of(device: Device, design: DesignLike = None) -> Chain:
    """The device's own design, or the bundled one of this name, or a user's design over the device's."""
    if isinstance(design, Chain):
        return design
    own = _on(device, choose("design", device.design, HARDWARE))
    if not design:
        return own
    if not is_bundled(design):
        return Overlay(_as_design(_imported(design) if isinstance(design, str) else design), own)
    chosen = _on(device, design.strip().lower())
    missing = chosen.hardware.missing_from(device)
    if missing:
        raise InputError(f"{device.name} cannot take the design {design}: it lacks figures such as {missing[0]!r}")
    return chosen


def _is_kernel(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Kernel) and value is not Kernel


def _as_design(given: Any) -> Design:
    if _is_kernel(given):
        return Design([given])
    if not isinstance(given, Design):
        raise InputError(f"a design is a name, a subclass of Kernel or a Design, not {given!r:.80}")
    return given


@lru_cache(maxsize=1)
def _entry_points() -> dict[str, str]:
    return {point.name: point.value for point in metadata.entry_points(group=ENTRY_POINTS)}


def _imported(name: str, what: str = "design") -> Any:
    """From "module:NAME", or from the name of an entry point. A module may be in the working directory."""
    if ":" not in name:
        hint = 'Your own is "module:NAME".'
        name = _entry_points()[choose("design", name, [*HARDWARE, *_entry_points()], hint)]
    module_name, _, attribute = (part.strip() for part in name.rpartition(":"))
    if not all(part.isidentifier() for part in module_name.split(".")) or module_name.endswith(".py"):
        raise InputError(f'{name!r} is not "module:NAME". For the class Mine in mine.py, that is "mine:Mine"')
    sys.path.append(os.getcwd())
    try:
        with blaming_the_author():
            module = import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"cannot import the {what} {name}: {error}") from None
    finally:
        sys.path.pop()
    if not hasattr(module, attribute):
        designs = [key for key, value in vars(module).items() if isinstance(value, Design | Op) or _is_kernel(value)]
        raise unknown(f"name in {module_name},", attribute, designs)
    return getattr(module, attribute)


def _imported_op(text: str) -> Any:
    """From "module:NAME", or from "module:Kernel.op"."""
    name = text.removesuffix(".op")
    named = _imported(name, "op")
    if not _is_kernel(named):
        return named
    if name == text or not stated_op(named):
        raise InputError(f"{name} is a kernel, so it is the design. If it states an op, that is {name}.op")
    return named.op


def _parsed(op: AnyOp | str) -> AnyOp:
    if isinstance(op, str) and re.fullmatch(r"[\w.]+:[\w.]+", op.strip()):
        op = _imported_op(op.strip())
    if not isinstance(op, AnyOp | str):
        raise InputError(f"an op is an Op, or text such as 'MUL_MAT(m=8192,n=1,k=2048)', not {op!r:.60}")
    return parse_op(op) if isinstance(op, str) else op


def _found(device: DeviceLike, design: DesignLike) -> tuple[Device, Chain]:
    device = load_device(device, design)
    return device, design_of(device, design)


def plan(
    op: AnyOp | str, device: DeviceLike, design: DesignLike = None, variant: str = "after", **overrides: Any
) -> Plan:
    """How `device` runs `op`, "before" or "after" the design's pull request.

    `op` is an `Op`, or is spelt as test-backend-ops spells it. `design` may be a kernel of your own. An override
    replaces one of the design's choices, or one of the device's figures, in the unit of its device file.
    """
    made = plan_with(op, device, design, variant, overrides)
    if not is_bundled(design):  # the code that it was given may be edited later
        with suppress(InputError):  # whoever asks for the time or the verdict gets the error
            packs_of(made)
            made.check()
    return made


def plan_with(
    op: AnyOp | str, device: DeviceLike, design: DesignLike, variant: str, overrides: Mapping[str, Any]
) -> Plan:
    """`plan`, for overrides whose names come from a user and might clash with its arguments."""
    return planned(_parsed(op), *_found(device, design), choose("variant", variant, VARIANTS), overrides)


def tune(
    op: AnyOp | str, device: DeviceLike, design: DesignLike = None, variant: str = "after", **choices: Any
) -> "Ranking":
    """Plan, check and time every combination of these lists of values, and run the winner. One value holds for all."""
    from kernelbook.design.tuning import ranking_of, search  # it needs JAX and pandas

    return ranking_of(search(_parsed(op), *_found(device, design), choose("variant", variant, VARIANTS), choices))


def verify(
    design: DesignLike,
    device: DeviceLike,
    ops: Iterable[AnyOp | str] | None = None,
    *,
    orders: int = 4,
    tolerance: float | None = None,
    **overrides: Any,
) -> "Verification":
    """Try each kernel of a design on ragged ops that it takes, or on `ops`.

    A kernel must pass the checker, and match float64 in each of `orders` legal orders of its steps and on hostile
    inputs. `tolerance` is an NMSE, and by default follows the narrowest type that the kernel uses.
    """
    from kernelbook.design.suite import trials_of

    device, chain = _found(device, design)
    return trials_of(chain, device, ops, orders, tolerance, overrides)
