"""The parts of XLA's C interface (`xla/ffi/api/c_api.h` in jaxlib) that the bridge uses.

Every field used is a 64-bit word or half of one, so each struct is described by word positions.
Word 0 of a struct is its size in bytes, and word 1 its chain of extensions.

If jaxlib has changed this interface, XLA's version of each op runs instead, with a warning.
"""

import re
import sys
from pathlib import Path

import jax

MAJOR_VERSION = 0
SIZE, EXTENSION = 0, 1

# XLA_FFI_CallFrame, with its Args, Rets and Attrs laid out in place.
FRAME_API, FRAME_CONTEXT = 2, 3
FRAME_ARGS, FRAME_ARG_LIST = 5, 9
FRAME_RET_LIST = 14
FRAME_ATTRS, FRAME_ATTR_LIST = 15, 20
ARGS_BYTES, ATTRS_BYTES = 40, 48

BUFFER_DATA, ARRAY_DATA = 3, 2

# XLA_FFI_Metadata_Extension and XLA_FFI_Metadata.
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_QUERY = 1, 3, 1
METADATA_VERSION, METADATA_VERSION_NUMBERS, METADATA_TRAITS, VERSION_BYTES = 1, 3, 4, 24

# XLA_FFI_Api: a table of functions after seven words of heading.
API_FIRST_FUNCTION = 6
API_ERROR_CREATE, API_ERROR_DESTROY, API_SCHEDULE = 6, 8, 17
INTERNAL_ERROR = 13

# The same layout in the header's own names, to compare with the installed jaxlib's.
_HEAD = "struct_size extension_start"
_FIELDS = {
    "CallFrame": f"{_HEAD} api ctx stage args rets attrs",
    "Args": f"{_HEAD} size types args",
    "Rets": f"{_HEAD} size types rets",
    "Attrs": f"{_HEAD} size types names attrs",
    "Buffer": f"{_HEAD} dtype data rank dims",
    "Array": "dtype size data",
    "Metadata": "struct_size api_version traits",
    "Error_Create_Args": f"{_HEAD} message errc",
    "Error_Destroy_Args": f"{_HEAD} error",
    "ThreadPool_Schedule_Args": f"{_HEAD} ctx task data",
}
_FUNCTIONS = {
    "Error_Create": API_ERROR_CREATE,
    "Error_Destroy": API_ERROR_DESTROY,
    "ThreadPool_Schedule": API_SCHEDULE,
}


def header() -> str:
    """The installed header without its comments, or nothing if this jaxlib has none."""
    path = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    return re.sub(r"//.*", "", path.read_text(encoding="utf-8")) if path.is_file() else ""


def version(header: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))


def mismatch(header: str) -> str | None:
    """How `header` differs from the layout above, if it does."""
    if sys.maxsize < 2**32 or sys.byteorder != "little":
        return "the kernels need a 64-bit little-endian machine"
    if version(header)[:1] != (MAJOR_VERSION,):
        return f"XLA's interface is not at version {MAJOR_VERSION}.x"
    bodies = dict(re.findall(r"struct XLA_FFI_(\w+) \{(.*?)\}", header, re.DOTALL))
    fields = {name: re.findall(r"(\w+)\)?;", body) for name, body in bodies.items()}
    for name, expected in _FIELDS.items():
        if fields.get(name, [])[: len(expected.split())] != expected.split():
            return f"XLA_FFI_{name} has changed"
    table = fields.get("Api", [])[len(f"{_HEAD} api_version internal_api".split()) :]
    for name, word in _FUNCTIONS.items():
        if table[word - API_FIRST_FUNCTION :][:1] != [f"XLA_FFI_{name}"]:
            return f"XLA_FFI_{name} has moved"
    return None
