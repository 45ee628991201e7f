"""The leaves of a call that are neither arrays nor declared static.

Where `jax.jit` takes the call, a Python scalar in an Equinox module is traced. Where it does not,
because a leaf is a function or the code branches on a scalar, the answer is `eqx.filter_jit`'s,
to which they are all static.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from polyshape.inputs import trees
from polyshape.inputs.reads import is_library
from polyshape.inputs.state import is_fixed
from polyshape.inputs.trees import Node, Path
from polyshape.lowering.errors import Error, Suggestion

# Positions among the leaves of a call.
Positions: TypeAlias = frozenset[int]
NONE: Positions = frozenset()
_T = TypeVar("_T")
_CONSTANTS = (str, bytes, enum.Enum, np.dtype, range, slice, frozenset, types.EllipsisType)
_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)
# What code raises when it gets a tracer for a number, directly or after `isinstance`.
_REFUSALS = (
    *(TypeError, ValueError, LookupError, AttributeError),
    *(AssertionError, RuntimeError, OverflowError, Error),
)


class NotAPytree(Error, TypeError):
    """An argument is an object that could change unseen. `jax.jit` raises a `TypeError` too."""


def _with_owners(
    node: Node, path: Path = (), owner: Any = None
) -> Iterator[tuple[Path, Node, Any]]:
    """Each leaf, with the class of the nearest Equinox module around it."""
    if node.is_leaf:
        yield path, node, owner
    if node.cls is not None and trees.is_module_class(node.cls):
        owner = node.cls
    for key, child in zip(node.keys, node.children, strict=True):
        yield from _with_owners(child, (*path, key), owner)


def _undeclared(root: Node) -> list[tuple[int, Path, Any, Any]]:
    """The position, path, value and owner of each leaf that `jax.jit` would trace or refuse."""
    listed = enumerate(_with_owners(root))
    return [(i, path, n.value, owner) for i, (path, n, owner) in listed if n.state is not None]


def _may_be_built_in(value: Any, in_module: bool) -> bool:
    kind: Any = type(value)
    if isinstance(value, _CONSTANTS + _CODE) or is_fixed(value):
        return True
    if callable(value) and is_library(kind.__module__) and hasattr(value, "__name__"):
        return True  # Such as the result of `jax.custom_vjp`.
    # A module's settings may be a frozen dataclass, or a sentinel.
    return in_module and (kind is object or kind.__hash__ not in (None, object.__hash__))


def refuse_objects(root: Node) -> None:
    for _, path, value, owner in _undeclared(root):
        if not _may_be_built_in(value, owner is not None):
            static = "list the argument in static_argnames" if len(path) == 1 else None
            static = "declare the field with eqx.field(static=True)" if owner else static
            raise NotAPytree(
                f"The argument {trees.label(path)} is a {type(value).__name__}, which is neither "
                "an array nor a pytree.",
                Suggestion("make its class a pytree, as with jax.tree_util.register_dataclass."),
                Suggestion(f"if it never changes, {static or 'close over it'}."),
            )


def scalars(root: Node) -> Positions:
    """All the scalars of modules, if `jax.jit` would take the call's leaves."""
    listed = _undeclared(root)
    is_taken = all(type(value) in trees.SCALARS for _, _, value, _ in listed)
    return frozenset(i for i, *_ in listed) if is_taken else NONE


def tracing(root: Node, positions: Collection[int]) -> Node:
    """`root`, with arrays for the leaves at `positions`."""
    if not positions:
        return root
    count = iter(range(len(root.leaves())))

    def mapped(node: Node) -> Node:
        if node.is_leaf:
            return Node("array", is_setting=True) if next(count) in positions else node
        return dataclasses.replace(node, children=tuple(map(mapped, node.children)))

    return mapped(root)


def traced_or_static(positions: Positions, attempt: Callable[[Positions], _T]) -> _T:
    """If the function fails with no scalar traced too, that error is its own, and is raised."""
    if positions:
        try:
            return attempt(positions)
        except jax.errors.JaxRuntimeError:  # The trace was good, and has run.
            raise
        except _REFUSALS:
            pass
    return attempt(NONE)
