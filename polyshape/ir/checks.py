"""What stands in an export for a callback in a branch, such as that of `eqx.error_if`.

A program with checks returns one more int32, its *code*: 0 if it reached none of them, and else
the number, from 1, of the first that it reached. An op that a data-dependent size does not suit is
a check too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polyshape.lowering.errors import ArtifactError, CheckError, ShapeError, Suggestion
from polyshape.lowering.types import Array

# The code of a run that has to be made again, with more room or in another variant.
STOPPED = -1
_IF_EMPTY = (
    Suggestion("give a reduction an initial= value."),
    Suggestion("use the selection only under lax.cond(len(kept) > 0, ...)."),
)


class Check(NamedTuple):
    """The error for one way to reach a callback, or for a size that an op cannot take."""

    reason: str
    location: str | None
    is_of_size: bool = False


def raise_for(checks: Sequence[Check], code: Array) -> None:
    """Raises unless the code is 0. The lanes of one request have a code each."""
    if (number := int(np.asarray(code).max())) not in (0, STOPPED):
        if not 0 < number <= len(checks):
            raise ArtifactError(f"The program names check {number}, of {len(checks)}.")
        reason, location, is_of_size = checks[number - 1]
        if is_of_size:
            raise ShapeError(
                reason, *(_IF_EMPTY if " 0 elements" in reason else ()), location=location
            )
        raise CheckError(reason, location=location)


@dataclasses.dataclass(frozen=True)
class Raiser:
    """The callback that raises a model's errors in an outer JAX program. It takes a position."""

    checks: tuple[Check, ...]

    def __call__(self, index: Array) -> None:
        raise_for(self.checks, np.asarray(index) + 1)
