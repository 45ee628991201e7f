"""Finds JAX's private names, and records what is lost with each one that is not there.

No private name is imported. `private` looks each up once, so using it costs no more than an import
would, and one that has moved is only noticed by the code that needs it.
"""

from __future__ import annotations

import enum
import importlib
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jaxlib import version

from polyshape.lowering.errors import Error, Suggestion

JAXLIB_VERSION: str = version.__version__
# The oldest and the newest release that the tests have passed on.
TESTED = ((0, 10, 2), (0, 12, 2))


class Feature(enum.Enum):
    """What is turned off as a whole if one of its names is missing."""

    PADDED_JIT = enum.auto()  # Without it, `ps.jit` is `jax.jit`.
    PADDED_TRANSFORMS = enum.auto()  # The same, but only under `grad` and `vmap`.
    SYMBOLIC_TRACES = enum.auto()  # Without it, functions are traced at concrete sizes.


class MissingName(Error):
    """Something needs a private name that this version of JAX does not have."""


# Every name that has been looked for, and whether it was found.
looked_up: dict[str, bool] = {}
_lost: dict[Feature, str] = {}


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def missing(name: str) -> MissingName:
    oldest, newest = map(_dotted, TESTED)
    return MissingName(
        f"JAX {jax.__version__} has moved or changed {name}, which polyshape needs for this.",
        Suggestion(f"upgrade polyshape, or install a version of JAX from {oldest} to {newest}."),
    )


def lacking(feature: Feature) -> MissingName | None:
    """Why a feature is turned off, if it is."""
    return missing(_lost[feature]) if feature in _lost else None


def full_name(module: str) -> str:
    return module if module.startswith("jax") else f"jax._src.{module}"


def _find(place: str) -> Any:
    module, _, attributes = place.partition(":")
    try:
        found: Any = importlib.import_module(full_name(module))
    except ImportError:
        return None
    for attribute in attributes.split("."):
        found = getattr(found, attribute, None)
    return found


def private(
    place: str,
    *elsewhere: str,
    otherwise: Any = None,
    needed_for: Feature | None = None,
    check: Callable[[Any], bool] = lambda _: True,
) -> Any:
    """The object at `module:attribute`, where the module is in `jax._src` unless it is named whole.

    Args:
        elsewhere: Other places that have the same object.
        otherwise: What to use in its absence. By default that is a class without instances, which
            raises `MissingName` when it is called.
        needed_for: The feature that its absence turns off.
        check: Whether what is there is still what it was.
    """
    for each in (place, *elsewhere):
        found = _find(each)
        if found is not None and check(found):
            looked_up[place] = True
            return found
    looked_up[place] = False
    if needed_for is not None:
        _lost.setdefault(needed_for, place.replace(":", "."))

    class Absent:
        def __new__(cls, *_: object, **__: object) -> NoReturn:
            raise missing(place.replace(":", "."))

    return Absent if otherwise is None else otherwise


def has(*places: str) -> bool:
    """Whether `private` has found all of these."""
    return all(looked_up[place] for place in places)


def _warn_if_untested() -> None:
    oldest, newest = TESTED
    if not oldest <= jax.__version_info__[:3] <= newest:
        warnings.warn(
            f"polyshape is tested with JAX {_dotted(oldest)} to {_dotted(newest)}, and this is "
            f"{jax.__version__}. Where JAX has changed, it compiles more often or says what is "
            "missing. Check a model with ps.compare.",
            stacklevel=1,
        )


_warn_if_untested()
