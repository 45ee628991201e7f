"""The exceptions and the warning that every layer raises."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Suggestion:
    """A change that gets past an error, as text and as data.

    Attributes:
        text: What to change, in words.
        options: Keyword arguments to add to, or replace in, the `ps.export` call.
        replace: `(old, new)` source text to change on the user's line, if the fix is an edit.
    """

    text: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    replace: tuple[str, str] | None = None


class Error(Exception):
    """Base of polyshape's errors.

    Attributes:
        reason: The cause, without location or fixes.
        location: The user's source line, as `file:line`, where one is known.
        suggestions: The fixes, best first.
    """

    def __init__(self, reason: str, *suggestions: Suggestion, location: str | None = None) -> None:
        self.reason = reason
        self.location = location
        self.suggestions = suggestions
        lines = [reason, *([f"  at {location}"] if location else [])]
        lines += [f"{'Or' if i else 'Fix'}: {s.text}" for i, s in enumerate(suggestions)]
        super().__init__("\n".join(lines))

    @property
    def suggestion(self) -> Suggestion | None:
        """The best fix, if there is one."""
        return self.suggestions[0] if self.suggestions else None


class SpecError(Error, ValueError):
    """`dynamic_axes`, a constraint, a bucket policy or another option is malformed."""


class ExportError(Error):
    """The function cannot be traced or saved."""


class ShapeError(Error, ValueError):
    """A call's arguments or sizes do not fit the model."""


class CheckError(Error, RuntimeError):
    """A call's data took a branch that holds a callback, as that of `eqx.error_if` does."""


class BusyError(Error):
    """A generator's queue is full."""


class RefinementError(Error):
    """A dynamic StableHLO module cannot be made static."""


class ArtifactError(Error):
    """A file is not an artifact that this release can run."""


class FallbackWarning(UserWarning):
    """There will be more compiles than planned, as when a dimension needs one per size."""


class NotSelective(ExportError):
    """A backward pass has to know, when it is traced, which results are differentiated."""
