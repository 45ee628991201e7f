"""What stands in an export for a callback in a branch, such as that of `eqx.error_if`.

A program with checks returns one more int32, its *code*: 0 if it reached none of them, and else
the number, from 1, of the first that it reached.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polyshape.lowering.errors import ArtifactError, CheckError
from polyshape.lowering.types import Array


class Check(NamedTuple):
    """The error for one way to reach a callback."""

    reason: str
    location: str | None


def raise_for(checks: Sequence[Check], code: Array) -> None:
    """Raises unless the code is 0. The lanes of one request have a code each."""
    if number := int(np.asarray(code).max()):
        if not 0 < number <= len(checks):
            raise ArtifactError(f"The program names check {number}, of {len(checks)}.")
        reason, location = checks[number - 1]
        raise CheckError(reason, location=location)


@dataclasses.dataclass(frozen=True)
class Raiser:
    """The callback that raises a model's errors in an outer JAX program. It takes a position."""

    checks: tuple[Check, ...]

    def __call__(self, index: Array) -> None:
        raise_for(self.checks, np.asarray(index) + 1)
