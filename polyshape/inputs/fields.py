"""Reads options and messages into msgspec structs, with errors that say what a field takes."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Mapping
from typing import Annotated, TypeVar, get_args

import msgspec
import numpy as np
from msgspec import Meta

from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.errors import SpecError

# A field's `description` ends the sentence "It must be".
Count = Annotated[int, Meta(ge=0, le=INT32_MAX, description=f"an integer from 0 to {INT32_MAX}")]
Limit = Annotated[int, Meta(ge=1, le=INT32_MAX, description=f"an integer from 1 to {INT32_MAX}")]
Finite = Annotated[float, Meta(ge=0, le=sys.float_info.max, description="finite, and 0 or more")]
_PLAIN = {str: "a string", int: "an integer", bool: "true or false"}
# The second is for a string with a lone surrogate.
INVALID = (msgspec.ValidationError, UnicodeEncodeError)
_Record = TypeVar("_Record", bound=msgspec.Struct)


class FieldError(SpecError):
    def __init__(self, reason: str, field: str = "") -> None:
        super().__init__(reason)
        self.field = field


def read(kind: type[_Record], given: Mapping[str, object], owner: str = "") -> _Record:
    """The fields that `kind` has. None asks for the default. `owner` begins an error's message."""
    values = {
        name: value.item() if isinstance(value, np.generic) else value
        for name in kind.__struct_fields__
        if (value := given.get(name)) is not None
    }
    try:
        return msgspec.convert(values, kind)
    except INVALID:
        for field in msgspec.structs.fields(kind):
            if field.required or field.name in values:
                _check(field, values.get(field.name), owner)
        raise


def _check(field: msgspec.structs.FieldInfo, value: object, owner: str) -> None:
    try:
        msgspec.convert(value, field.type)
    except INVALID:
        found = "it is missing" if value is None else f"got {reprlib.repr(value)}"
        reason = f"{owner}{field.name} must be {_description(field.type)}; {found}."
        raise FieldError(reason, field.name) from None


def _description(hint: object) -> str | None:
    """The outermost one that the type has."""
    if isinstance(hint, Meta):
        return hint.description
    if isinstance(hint, type):
        return _PLAIN.get(hint)
    return next(filter(None, map(_description, reversed(get_args(hint)))), None)
