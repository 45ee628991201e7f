"""A `ps.jit` function as a plain `jax.jit`, for where the shapes are an outer trace's business."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

import jax

from polyshape.frontend.function import call_unchanged
from polyshape.inputs import integers, leaves, trees
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.state import State
from polyshape.inputs.statics import static_key
from polyshape.inputs.trees import Path, Static
from polyshape.jitting.settings import Settings
from polyshape.lowering import compat
from polyshape.lowering.errors import ShapeError, SpecError
from polyshape.tables import Table


@jax.tree_util.register_static
class _Hidden:
    """A leaf that is no array, such as a function, as a pytree with no leaves."""

    def __init__(self, value: Any, state: State | None) -> None:
        self.value = value
        self._key = static_key(value), state

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hidden) and other._key == self._key


def _hide(tree: Any, root: trees.Node) -> Any:
    statics = [(i, node) for i, (_, node) in enumerate(root.leaves()) if node.kind != "array"]
    if not statics:
        return tree
    values, structure = jax.tree.flatten(tree)
    for i, node in statics:
        values[i] = _Hidden(node.value, node.state)
    return jax.tree.unflatten(structure, values)


def _reveal(tree: Any) -> Any:
    def is_hidden(x: Any) -> bool:
        return isinstance(x, _Hidden)

    return jax.tree.map(lambda x: x.value if is_hidden(x) else x, tree, is_leaf=is_hidden)


def hiding(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, in a form that `jax.jit` takes even if it has leaves that are no arrays."""

    @functools.wraps(fn, updated=())
    def hidden(*args: Any, **kwargs: Any) -> Any:
        result = call_unchanged(fn, *_reveal((args, kwargs)))
        return _hide(result, trees.describe(result))

    return hidden


def integers_in(settings: Settings, call: Any) -> dict[Path, int]:
    """The ints of a wrapped call that are sizes, by their positions among its leaves."""
    if not settings.options.dynamic_axes:
        return {}
    root, values = settings.parameters.describe(call), jax.tree.leaves(call)
    root = leaves.tracing(root, leaves.scalars(root))
    positions = [i for i, (_, node) in enumerate(root.leaves()) if node.kind == "array"]
    try:
        found = settings.integers(root, [values[i] for i in positions])
    except (ShapeError, SpecError):  # Here `dynamic_axes` need not fit: nothing is padded.
        return {}
    return {path: positions[i] for path, i in found.items()}


def _with_sizes_static(settings: Settings, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The call, wrapped, with each int that is a size as a static leaf."""
    call = settings.parameters.wrap(args, kwargs)
    values, structure = jax.tree.flatten(call)
    for path, i in integers_in(settings, call).items():
        values[i] = Static(integers.carrier(values[i], trees.label(path)).shape[0])
    return jax.tree.unflatten(structure, values)  # type: ignore[no-any-return]


def by_name(
    kind: str, names: Collection[str], parameters: Parameters, count: int, keywords: Iterable[str]
) -> dict[str, Any]:
    """Options such as `static_argnums`, for a call with `count` positional arguments."""
    return {
        f"{kind}_argnums": [i for i in range(count) if parameters.name(i) in names],
        f"{kind}_argnames": [name for name in keywords if name in names],
    }


class Nested:
    """Calls `jax.jit` of the function, with the options that `ps.jit` was given."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fn = hiding(settings.traced)
        self._jitted: dict[tuple[Any, ...], Any] = {}
        self._need_values: Table[Hashable, bool] = Table()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = _with_sizes_static(self._settings, args, kwargs)
        root = self._settings.parameters.describe(call)
        leaves.refuse_objects(root)
        scalars = leaves.scalars(root)
        if not scalars:
            return self._call(*_hide(call, root))
        form = jax.tree.structure(_hide(call, leaves.tracing(root, scalars)))

        def attempt(traced: leaves.Positions) -> Any:
            result = self._call(*_hide(call, leaves.tracing(root, traced)))
            self._need_values.put(form, not traced)
            return result

        known = leaves.NONE if self._need_values.get(form) else scalars
        return leaves.traced_or_static(known, attempt)

    def _call(self, args: Any, kwargs: Any) -> Any:
        key = compat.is_eager(), len(args), *kwargs
        if key not in self._jitted:
            self._jitted[key] = self._jit(len(args), kwargs)
        return _reveal(self._jitted[key](*args, **kwargs))

    def _jit(self, count: int, keywords: Collection[str]) -> Any:
        parameters, options = self._settings.parameters, dict(self._settings.options.jit_options)
        if not compat.is_eager():  # JAX takes these from the outermost `jit` only.
            options.pop("compiler_options", None)
        options |= by_name("static", parameters.static, parameters, count, keywords)
        options |= by_name("donate", self._settings.options.donated, parameters, count, keywords)
        return jax.jit(self._fn, **options)


def op_by_op(settings: Settings, args: Any, kwargs: Any) -> Any:
    """As JAX runs a function when it is debugging, so that it can point at the line."""
    call = _with_sizes_static(settings, args, kwargs)
    root = settings.parameters.describe(call)

    def traceable(scalars: leaves.Positions) -> trees.Node:
        traced = leaves.tracing(root, scalars)
        if scalars:
            with jax.disable_jit(False):
                args, kwargs = _hide(call, traced)
                jax.eval_shape(hiding(settings.traced), *args, **kwargs)
        return traced

    values, treedef = jax.tree.flatten(call)
    nodes = leaves.traced_or_static(leaves.scalars(root), traceable).leaves()
    with jax.disable_jit():
        for i, (_, node) in enumerate(nodes):
            if isinstance(values[i], Static):
                values[i] = values[i].value
            elif node.kind == "array" and not isinstance(values[i], jax.Array | jax.Ref):
                values[i] = jax.numpy.asarray(values[i])
        return call_unchanged(settings.traced, *jax.tree.unflatten(treedef, values))
