"""The twins of loops and branches, for bodies that make a size from data or change one.

Each first calls the original. If that meets such a size, it starts again with a scoped body. An
array whose size changes then crosses between steps in a buffer of fixed *room*, beside its size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from polyshape.bucketing import arrays
from polyshape.bucketing.extents import from_jax
from polyshape.bucketing.rules.computed import UNBOUNDED, need_room_p
from polyshape.frontend.symbolic import observer, selection, twins
from polyshape.frontend.symbolic.observer import NeedsScope, Observer
from polyshape.frontend.symbolic.scoping import scoped
from polyshape.frontend.symbolic.twins import Original
from polyshape.lowering.dims import Size, maximum, names
from polyshape.lowering.types import Array, Extent

# A leaf's position in a pytree, and one of its axes.
Place: TypeAlias = tuple[int, int]
# The axes that change. Those in one group always have one size.
Groups: TypeAlias = Sequence[Sequence[Place]]
# How JAX refuses a carry, or the results of branches, that differ in shape.
_OTHER_SHAPES = "the shapes do not match"


class _Changes(BaseException):
    """More axes of a carry change than were known to."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups


class _Buffers:
    """Stores the leaves of a pytree whose axes `groups` change."""

    def __init__(self, watching: Observer, groups: Groups) -> None:
        self._watching, self._groups = watching, groups
        self._rooms = [selection.room(watching) for _ in groups]

    def stored(self, tree: Any) -> tuple[Any, list[Array]]:
        leaves, structure = jax.tree.flatten(tree)
        sizes = []
        for places, room, size in zip(self._groups, self._rooms, self.sizes(tree), strict=True):
            sizes.append(jnp.asarray(size, np.int32))
            need_room_p.bind(sizes[-1] + np.int32(1), variable=room + 1)
            for i, axis in places:
                leaves[i] = arrays.fit_axis(jnp.asarray(leaves[i]), axis, room)
        return jax.tree.unflatten(structure, leaves), sizes

    def taken(self, stored: tuple[Any, Sequence[Array]]) -> Any:
        leaves, structure = jax.tree.flatten(stored[0])
        for places, room, value in zip(self._groups, self._rooms, stored[1], strict=True):
            size = selection.size_from(self._watching, value, room, is_tied=True)
            for i, axis in places:
                leaves[i] = arrays.fit_axis(leaves[i], axis, size)
        return jax.tree.unflatten(structure, leaves)

    def sizes(self, tree: Any) -> list[Extent]:
        leaves = jax.tree.leaves(tree)
        return [np.shape(leaves[i])[axis] for (i, axis), *_ in self._groups]

    def limit(self, group: int, most: Size) -> None:
        self._watching.computed[str(self._rooms[group] + 1)] = most + 1


def _groups(*trees: Any, known: Groups = ()) -> Groups:
    """The axes at which the trees differ, and those `known`. Other differences are JAX's."""
    if len({jax.tree.structure(tree) for tree in trees}) > 1:
        return known
    earlier = {place: number for number, places in enumerate(known) for place in places}
    found: dict[Any, list[Place]] = {}
    for i, leaves in enumerate(zip(*map(jax.tree.leaves, trees), strict=True)):
        shapes = [tuple(map(from_jax, np.shape(x))) for x in leaves]
        if len({*map(len, shapes)}) > 1:
            return known
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            if len({*sizes}) > 1 or (i, axis) in earlier:
                found.setdefault((earlier.get((i, axis)), sizes), []).append((i, axis))
    return [*found.values()]


def _start_again(watching: Observer, why: BaseException, asked: tuple[int, int]) -> None:
    """What the abandoned trace of a body has asked says nothing about the next."""
    watching.doubts.forget(why)
    watching.take_back(*asked)
    selection.trace_afresh(watching)


def _attempt(plain: Callable[[], Any], sized: Callable[[Observer], Any]) -> Any:
    watching = observer.current.get()
    if watching is None or not watching.is_running:
        return plain()
    depth, known = len(watching.bodies), (len(watching.facts), len(watching.aliases))
    try:
        with watching.body(is_scoped=False):
            return plain()
    except NeedsScope as need:
        if need.depth != depth:
            raise
        _start_again(watching, need, known)
    except TypeError as error:
        if _OTHER_SHAPES not in str(error):
            raise
        _start_again(watching, error, known)
    return sized(watching)


def _in_scope(watching: Observer, fn: Callable[..., Any], *args: Any) -> Any:
    with watching.body(is_scoped=True):
        return scoped(fn, *args)


def _loop(watching: Observer, run: Callable[..., Any], init: Any, steps: Extent | None) -> Any:
    """`run(start, step, test)` runs the loop, and returns its carry and its other results.

    `step(fn, carry, *args)` stands for `fn(carry, *args)`, which returns the same two. `test` is
    for a function that only reads the carry.
    """
    groups: Groups = ()
    asked = len(watching.facts), len(watching.aliases)
    while True:
        buffers = _Buffers(watching, groups)

        def one(
            fn: Any, stored: Any, *args: Any, buffers: _Buffers = buffers, known: Groups = groups
        ) -> Any:
            old = buffers.taken(stored)
            outside = {*watching.computed}
            new, rest = fn(old, *args)
            if (found := _groups(old, new, known=known)) != known:
                raise _Changes(found)
            ends = zip(*map(buffers.sizes, (init, old, new)), strict=True)
            for group, (first, before, after) in enumerate(ends):
                most = watching.largest(from_jax(after), kept=outside)
                buffers.limit(
                    group, _largest(watching, steps, from_jax(first), from_jax(before), most)
                )
            return buffers.stored(new), rest

        def step(fn: Any, *args: Any, one: Any = one) -> Any:
            return _in_scope(watching, functools.partial(one, fn), *args)

        def test(fn: Any, stored: Any, buffers: _Buffers = buffers) -> Any:
            return _in_scope(watching, lambda given: fn(buffers.taken(given)), stored)

        try:
            last, rest = run(buffers.stored(init), step, test)
            return buffers.taken(last), rest
        except _Changes as changes:
            groups = changes.groups
            _start_again(watching, changes, asked)


def _largest(watching: Observer, steps: Extent | None, first: Size, old: Size, new: Size) -> Size:
    """The most that a carry's axis can reach, if it goes from `old` to `new` in each step."""
    if names(new).isdisjoint(watching.inner):
        return maximum(first, new)
    if watching.scope.bounds.range(new - old)[1] <= 0:
        return first
    if (most := watching.scope.bounds.range(new)[1]) < UNBOUNDED:
        return maximum(first, most)
    if steps is None or not names(new - old).isdisjoint(watching.inner):
        return UNBOUNDED
    return first + from_jax(steps) * maximum(new - old, 0)


def scan(
    original: Original,
    f: Any,
    init: Any,
    xs: Any = None,
    length: Extent = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def call(body: Any, start: Any) -> Any:
        return twins.scan(original, body, start, xs, length, *args, **kwargs)

    def run(start: Any, step: Any, _: Any) -> Any:
        return call(functools.partial(step, f), start)

    def sized(watching: Observer) -> Any:
        steps = np.shape(jax.tree.leaves(xs)[0])[0] if length is None else length
        return _loop(watching, run, init, steps)

    return _attempt(lambda: call(f, init), sized)


def while_loop(original: Original, cond_fun: Any, body_fun: Any, init_val: Any) -> Any:
    def run(start: Any, step: Any, test: Any) -> Any:
        def body(stored: Any) -> Any:
            return step(lambda carry: (body_fun(carry), None), stored)[0]

        return original(functools.partial(test, cond_fun), body, start), None

    return _attempt(
        lambda: original(cond_fun, body_fun, init_val),
        lambda watching: _loop(watching, run, init_val, None)[0],
    )


def _branches(call: Callable[..., Any], branches: Sequence[Any], operands: Sequence[Any]) -> Any:
    """`call(branches)` takes one of them. Their results may differ in size."""

    def sized(watching: Observer) -> Any:
        outside = {*watching.computed}
        with watching.body(is_scoped=True):
            types = [jax.eval_shape(lambda *given, fn=fn: fn(*given), *operands) for fn in branches]
        # A size that a branch makes is its own, so it differs from the others'.
        buffers = _Buffers(watching, groups := _groups(*types))
        for group, sizes in enumerate(
            zip(*map(buffers.sizes, types if groups else ()), strict=True)
        ):
            each = (watching.largest(from_jax(size), kept=outside) for size in sizes)
            buffers.limit(group, functools.reduce(maximum, each))

        def branch(fn: Any, *given: Any) -> Any:
            return _in_scope(watching, lambda *own: buffers.stored(fn(*own)), *given)

        return buffers.taken(call([functools.partial(branch, fn) for fn in branches]))

    return _attempt(lambda: call(branches), sized)


def cond(
    original: Original, pred: Any, true_fun: Any, false_fun: Any, *operands: Any, **named: Any
) -> Any:
    return _branches(
        lambda both: original(pred, *both, *operands, **named),
        (true_fun, false_fun),
        (*operands, *named.values()),
    )


def switch(original: Original, index: Any, branches: Any, *operands: Any, **named: Any) -> Any:
    return _branches(
        lambda each: original(index, each, *operands, **named),
        tuple(branches),
        (*operands, *named.values()),
    )
