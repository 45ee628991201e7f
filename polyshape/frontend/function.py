"""The user's function as a function of flat arrays."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import jax
from jax.extend import core

from polyshape.frontend.symbolic.observer import Observer
from polyshape.inputs import trees
from polyshape.inputs.metadata import AxisOf, replaced
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.inputs.trees import Node, Tree
from polyshape.ir.sizes import Report
from polyshape.lowering import compat
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array, TreeDef

_F = TypeVar("_F", bound=Callable[..., Any])
SPLIT_AND_MERGE = Suggestion(
    "pass the state in and out: `graphdef, state = nnx.split(module)` outside, then "
    "`module = nnx.merge(graphdef, state)` at the top of the function, return `nnx.state(module)`, "
    "and apply it with `nnx.update(module, state)`."
)


def is_mutable(value: Any) -> bool:
    return trees.inherits(value, "flax.nnx", "Pytree", "Object", "Variable")


def mutable_parts(tree: Any) -> tuple[list[Any], Any]:
    """Flattens a pytree as far as its NNX objects."""
    # A `State` is the functional form: `nnx.merge` updates its variables, and they are returned.
    return jax.tree.flatten(tree, lambda x: is_mutable(x) or trees.inherits(x, "flax.nnx", "State"))


def snapshot(objects: Sequence[Any]) -> tuple[list[Any], Any]:
    leaves, structure = jax.tree.flatten(objects)
    return leaves, structure


def has_changed(objects: Sequence[Any], before: tuple[list[Any], Any]) -> bool:
    leaves, structure = snapshot(objects)
    return structure != before[1] or any(a is not b for a, b in zip(leaves, before[0], strict=True))


def call_unchanged(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `fn` on copies of its arguments, and refuses if it updates an NNX object among them."""
    mutable = [*filter(is_mutable, mutable_parts((args, kwargs))[0])]
    before = snapshot(mutable)
    result = fn(*args, **kwargs)
    if has_changed(mutable, before):
        raise ExportError(
            "The function updates an NNX object in place, and the update would be lost.",
            SPLIT_AND_MERGE,
        )
    return result


class Earlier(Protocol):
    """The runs of a forward pass, as its backward pass sees them."""

    @property
    def fixed(self) -> Mapping[str, Report]:
        """The dimensions that they needed as ints."""

    def run_at(
        self, sizes: Mapping[str, int], fixed: Collection[str], mirrored: bool = False
    ) -> Observer | None:
        """That of one which is right at these sizes, and saw the `fixed` dimensions as ints."""

    def real_sizes(self) -> Sequence[Mapping[str, int]]:
        """The sizes of those at real ints."""


@dataclasses.dataclass(frozen=True)
class Function:
    """A function with the structure and the static values of one call.

    Attributes:
        call: The structure of the arguments, keyed by name.
        params: The structure of the weights, if `fn` takes them first.
        weights: Their arrays.
        concrete: Whether it must never see a symbolic dimension or a patch of JAX.
        follows_axes: Whether the static data in `treedef` holds an `AxisOf`.
        stand_in: If its symbolic traces do more than those at real ints, one whose traces do not.
        earlier: Set if it takes up where the runs of another function left off.
        origin: The function that a transformation has made it from, if one has.
        is_inner: Whether it runs inside another JAX trace, and may close over that one's values.
        counts: Values at which to answer what it asks about its data-dependent variables.
        codes: The numbers that `checkify` has given its checks, for each run to use again.
    """

    fn: Callable[..., Any]
    signature: Signature
    call: Node
    treedef: TreeDef
    params: Tree | None = None
    weights: Sequence[ArraySpec] = ()
    concrete: bool = False
    follows_axes: bool = False
    stand_in: Function | None = None
    earlier: Earlier | None = None
    origin: Function | None = None
    is_inner: bool = False
    counts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    codes: list[int] = dataclasses.field(default_factory=list)

    @property
    def specs(self) -> list[ArraySpec]:
        return [*self.weights, *self.signature.arrays.values()]

    @functools.cached_property
    def has_settings(self) -> bool:
        """Whether it traces Python scalars of modules, which are static if that fails."""
        if self.origin is not None:
            return self.origin.has_settings
        roots = (self.call, *([] if self.params is None else [self.params.root]))
        return any(node.is_setting for root in roots for _, node in root.walk())

    @property
    def roots(self) -> list[Any]:
        """What the Python state of a run is reached from: the user's function first."""
        if self.origin is not None:
            return self.origin.roots
        trees = (self.call, *([] if self.params is None else [self.params.root]))
        nodes = [node for root in trees for _, node in root.walk()]
        return [self.fn, *(n.value for n in nodes), *{n.cls for n in nodes if n.cls is not None}]

    def named(self, flat: _F, before: int = 0, after: int = 0) -> _F:
        """`flat`, which JAX's messages now call by this function's name, and its arrays by theirs.

        It takes these arrays, with so many of polyshape's own before and after them.
        """
        weights = (
            [("params", *path) for path in self.params.root.array_paths()] if self.params else []
        )
        labels = [*map(trees.label, [*weights, *self.signature.arrays])]
        fn = self.roots[0]
        code = getattr(inspect.unwrap(getattr(fn, "func", fn)), "__code__", None)
        place = f" at {code.co_filename}:{code.co_firstlineno}" if code else ""
        names = (*["(internal)"] * before, *labels, *["(internal)"] * after)
        source = function_name(fn).replace(" ", "_") + place
        flat.__dict__["__fun_debug_info__"] = core.DebugInfo("jit", source, names, None)
        return flat

    def __call__(self, arrays: Sequence[Array]) -> tuple[Tree, list[Array]]:
        """Calls `fn` on the weights and arguments; returns its result's structure and arrays."""
        given = list(arrays[len(self.weights) :])
        for i in self.signature.integer_positions.values():
            given[i] = given[i].shape[0]
        rest = iter(given)
        leaves = [next(rest) if n.kind == "array" else n.value for _, n in self.call.leaves()]
        treedef = self.treedef
        if self.follows_axes:

            def size(x: Any) -> Any:
                return arrays[x.array].shape[x.axis] if isinstance(x, AxisOf) else x

            treedef = compat.map_node_data(treedef, lambda data: replaced(data, size))
        args, kwargs = treedef.unflatten(leaves)
        if self.params is not None:
            args = (self.params.unflatten(arrays[: len(self.weights)]), *args)
        return trees.split(call_unchanged(self.fn, args, kwargs))


def function_name(fn: Any) -> str:
    return str(getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__))
