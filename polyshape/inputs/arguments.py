"""Gives a call's arguments their names, and sets the static ones apart."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from polyshape.inputs import trees
from polyshape.inputs.digest import is_installed
from polyshape.inputs.trees import Node, Static
from polyshape.lowering.errors import ShapeError, SpecError, Suggestion
from polyshape.lowering.types import Aval


def as_tuple(value: Any) -> tuple[Any, ...]:
    return () if value is None else (value,) if isinstance(value, int | str) else tuple(value)


def _declared(fn: Callable[..., Any]) -> list[inspect.Parameter] | None:
    if not callable(fn):
        raise SpecError(f"Expected a function; got {fn!r}.")
    try:
        return list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # Written in C.
        return None


def _defaults(fn: Callable[..., Any]) -> dict[str, Any]:
    """A library's wrapper, such as `jax.jit`, keeps those of its function. A user's may not."""

    def is_users(wrapper: Any) -> bool:
        return inspect.isfunction(wrapper) and not is_installed(wrapper.__globals__.get("__name__"))

    inner = inspect.unwrap(fn, stop=is_users)
    try:
        declared = inspect.signature(inner, follow_wrapped=not is_users(inner)).parameters
    except (TypeError, ValueError):
        return {}
    return {name: parameter.default for name, parameter in declared.items()}


@dataclasses.dataclass(frozen=True)
class Parameters:
    """A function's parameters, without `params`. Unnamed ones are `arg0`, `arg1`, ...

    Attributes:
        positional: The names that can be given by position.
        static: The names of static arguments.
        accepted: All names, or None if the function takes `*args` or `**kwargs`.
        optional: Static arguments that were exported at their defaults, and so may be left out.
        empty_defaults: The kind of node of each default that is None or an empty container.
            None if the defaults are not known.
        size_defaults: The defaults of ints that are sizes. A call that leaves one out gets it.
    """

    positional: tuple[str, ...]
    static: frozenset[str] = frozenset()
    accepted: tuple[str, ...] | None = None
    optional: tuple[str, ...] = ()
    empty_defaults: Mapping[str, str] | None = None
    size_defaults: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(fn: Callable[..., Any], skip: int = 0) -> Parameters:
        listed = _declared(fn)
        if listed is None:
            return Parameters(())
        positional = [p.name for p in listed if p.kind <= p.POSITIONAL_OR_KEYWORD][skip:]
        keywords = [p.name for p in listed if p.kind == p.KEYWORD_ONLY]
        open_ended = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in listed)
        empty = {
            name: trees.BUILTIN[type(default)]
            for name, default in _defaults(fn).items()
            if type(default) in trees.BUILTIN and not default
        }
        accepted = None if open_ended else (*positional, *keywords)
        return Parameters(tuple(positional), accepted=accepted, empty_defaults=empty)

    def with_size_defaults(self, fn: Callable[..., Any], names: Iterable[str]) -> Parameters:
        """These parameters, with the default noted for each of `names` that has an int as one."""
        defaults = _defaults(fn)
        unnamed = {p.name for p in _declared(fn) or () if p.kind is p.POSITIONAL_ONLY}
        found = {n: defaults[n] for n in names if type(defaults.get(n)) is int and n not in unnamed}
        return dataclasses.replace(self, size_defaults=found)

    def exported_with(self, fn: Callable[..., Any], call: Node) -> Parameters:
        """These parameters, with the `optional` ones of the example `call` noted."""
        defaults = _defaults(fn)
        optional = tuple(
            name
            for name, node in zip(call.keys, call.children, strict=True)
            if node.kind == "static" and name in defaults and node.holds(defaults[name])
        )
        return dataclasses.replace(self, optional=optional)

    def name(self, position: int) -> str:
        return self.positional[position] if position < len(self.positional) else f"arg{position}"

    def select(self, option: str, numbers: Any, names: Any) -> frozenset[str]:
        """The names meant by a pair of options such as `static_argnums` and `static_argnames`."""
        count = len(self.positional)
        if any(i < 0 and (self.accepted is None or i < -count) for i in as_tuple(numbers)):
            raise SpecError(f"{option} {numbers} cannot be counted from the end; count from 0.")
        chosen = {self.name(i + count if i < 0 else i) for i in as_tuple(numbers)}
        chosen.update(as_tuple(names))
        for name in chosen:
            self.check_name(name, option)
        return frozenset(chosen)

    def check_name(self, name: Any, option: str) -> None:
        if not isinstance(name, str) or (self.accepted is not None and name not in self.accepted):
            known = ", ".join(self.accepted or self.positional) or "none"
            raise SpecError(
                f"{option} names the argument {name!r}, but the function's arguments are: {known}."
            )

    def wrap(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """`(args, kwargs)` with each static argument as one leaf, and with `size_defaults`."""
        if self.size_defaults:
            given = self.positional[: len(args)]
            kwargs = {**{k: x for k, x in self.size_defaults.items() if k not in given}, **kwargs}
        if not self.static:
            return args, kwargs
        return (
            tuple(Static(x) if self.name(i) in self.static else x for i, x in enumerate(args)),
            {k: Static(x) if k in self.static else x for k, x in kwargs.items()},
        )

    def describe(self, call: tuple[Any, Any]) -> Node:
        """A wrapped call as one node, keyed by name, with its leaves in flattening order."""
        args, kwargs = call
        names = [*map(self.name, range(len(args))), *sorted(kwargs)]
        for name in names[: len(args)]:
            if name in kwargs:
                raise ShapeError(f"The argument {name!r} is given both by position and by name.")
        values = [*args, *(kwargs[name] for name in sorted(kwargs))]
        return Node("dict", tuple(names), tuple(trees.describe(x, True) for x in values))


def type_of(leaf: Any, path: trees.Path) -> Aval:
    """The shape, dtype and weak type that `jax.jit` would see."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.core.ShapedArray(leaf.shape, dtype, weak_type=leaf.weak_type)
    try:
        return jax.typeof(leaf)
    except (TypeError, ValueError, OverflowError) as error:
        raise ShapeError(
            f"The argument {trees.label(path)} is not an array that JAX accepts: {error}",
            Suggestion("pass a numeric NumPy or JAX array."),
        ) from None
