"""A kernel's choices: the attributes of its class that a user can override and `kb.tune` can search."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, get_origin, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from kernelbook.errors import InputError, describe


@dataclass(frozen=True)
class Choice:
    default: Any
    least: int | None = None
    most: int | None = None
    multiple_of: int | None = None
    for_dispatch: bool = False
    type: Any = None  # from the attribute's annotation

    @property
    def has_limits(self) -> bool:
        return (self.least, self.most, self.multiple_of) != (None, None, None)

    @cached_property
    def _reader(self) -> TypeAdapter[Any]:
        limited: Any = Annotated[self.type, Field(ge=self.least, le=self.most, multiple_of=self.multiple_of)]
        return TypeAdapter(limited)

    def read(self, name: str, value: Any) -> Any:
        """The value in the choice's own type. From the command line it comes as text."""
        if value is None and self.default is None:
            return None
        if isinstance(value, bool) and self.type not in (bool, bool | None):
            raise InputError(f"{name}: is not a switch, so it cannot be {value}")
        try:
            return self._reader.validate_python(value)
        except ValidationError as error:
            raise InputError(f"{name}: {describe(error)}") from None


def choice(
    default: Any = None,
    *,
    least: int | None = None,
    most: int | None = None,
    multiple_of: int | None = None,
    for_dispatch: bool = False,
) -> Any:
    """A choice with limits. With no default it is None, until the user or the kernel's `solve` sets it.

    A choice `for_dispatch` decides which kernel runs, so it is in use even when another kernel does.
    """
    return Choice(default, least, most, multiple_of, for_dispatch)


def declared(cls: type, inherited: dict[str, Choice]) -> dict[str, Choice]:
    """The choices of a new class, its own first: each public attribute with both an annotation and a value."""
    hints = get_type_hints(cls, include_extras=True)
    own = {}
    for name, value in vars(cls).items():
        hint = hints.get(name)
        if name.startswith("_") or hint is None or ClassVar in (hint, get_origin(hint)):
            continue
        if isinstance(value, Choice):
            own[name] = replace(value, type=hint)
        else:  # a new default keeps the limits that it inherits
            own[name] = replace(inherited.get(name, Choice(None)), default=value, type=hint)
    return own | {name: one for name, one in inherited.items() if name not in own}
