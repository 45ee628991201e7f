"""Tells the comparisons of sizes in JAX's own code that need a guard from those that do not."""

from __future__ import annotations

import functools
import os
from types import CodeType, FrameType

from polyshape.frontend import frames
from polyshape.lowering import compat


def site(frame: FrameType) -> str | None:
    """The function of JAX for which `frame` compares sizes.

    None for polyshape's own code, and for JAX's algebra of sizes, which are written for symbols.
    """
    frame = frames.acting(frame)
    while frame.f_back is not None and _name(frame.f_code) in compat.COMPARES_FOR_CALLER:
        frame = frames.acting(frame.f_back)
    return _name(frame.f_code)


@functools.cache
def _name(code: CodeType) -> str | None:
    if code.co_filename.startswith((compat.PACKAGE_ROOT, compat.ALGEBRA_OF_SIZES)):
        return None
    path = code.co_filename.removeprefix(compat.JAX_ROOT).removesuffix(".py")
    module = ".".join(part for part in path.split(os.sep) if part != "_src")
    return f"{module}:{code.co_qualname.partition('.<locals>')[0]}"


def is_harmless(frame: FrameType) -> bool:
    """Whether the code of JAX at `frame` stays right if its comparison is left undecided."""
    found = site(frame)
    return found is None or found in compat.HARMLESS
