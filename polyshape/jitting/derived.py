"""What `jvp`, `vjp` and `vmap` make of a function of flat arrays: another such function.

Each is traced and padded like a user's own, so derivatives are taken before masking. Each returns
`(result, more arrays, Note)`, where `result` is that of the function it was made from.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from polyshape.bucketing import survey
from polyshape.bucketing.arrays import fit
from polyshape.call_op import Flags, chosen, merged
from polyshape.compiler.backward import checksum
from polyshape.frontend.function import Function
from polyshape.frontend.meshes import NeedsPlainJit
from polyshape.frontend.replay import Quietly
from polyshape.inputs.trees import Tree
from polyshape.jitting.recording import Playback, Recording, Recordings
from polyshape.lowering import compat
from polyshape.lowering.dims import names
from polyshape.lowering.types import Array

# An equation's position in a jaxpr, and one among its results.
Place: TypeAlias = tuple[int, int]
FlatCall: TypeAlias = Callable[[Sequence[Array]], tuple[Tree, list[Array]]]
Flat: TypeAlias = Callable[..., tuple[Any, list[Array], "Note"]]


class ClosesOverTracer(NeedsPlainJit):
    """Such a function is made anew for each call, so it has no compiles to share."""


@dataclasses.dataclass(frozen=True)
class Note:
    """What a trace found out.

    Attributes:
        flags: Which results have a tangent or lanes; or, going back, which inputs have a cotangent.
            JAX must know, since zero times an infinite derivative is NaN.
        forward: A checksum of the code that made the residuals, if there are any.
        residuals: Where in that code each is computed.
        recording: The function's run in a forward pass.
    """

    flags: Flags = ()
    forward: int | None = None
    residuals: tuple[Place, ...] = ()
    recording: Recording | None = dataclasses.field(default=None, compare=False)


class _Split:
    """A function, as one that returns first the results that a transformation has reached.

    If `used` is given, no other result counts as reached.
    """

    def __init__(self, function: FlatCall, used: Flags | None = None) -> None:
        self._function, self._used = function, used
        self.flags: Flags = ()
        self.tree: Tree

    def __call__(self, *arrays: Array) -> tuple[list[Array], list[Array]]:
        self.tree, outputs = self._function(arrays)
        outputs = [*map(jnp.asarray, outputs)]
        self.flags = self._used or tuple(map(compat.is_transformed, outputs))
        return chosen(self.flags, outputs), merged(self.flags, [None] * len(outputs), outputs)

    def result(self, reached: Sequence[Array], others: Sequence[Array]) -> Any:
        return self.tree.unflatten(merged(self.flags, reached, others))


def with_lanes(
    function: Function, axes: Sequence[int | None], count: int, name: Hashable, spmd: Hashable
) -> Flat:
    """`count` is the number of lanes, if no array has them. Results have theirs first."""

    def mapped(*arrays: Array) -> Any:
        split = _Split(function)
        size = count if all(axis is None for axis in axes) else None
        over = jax.vmap(split, tuple(axes), (0, None), name, size, spmd)
        return split.result(*over(*arrays)), [], Note(split.flags)

    return mapped


def with_tangents(function: Function, nonzero: Flags, again: Playback | None) -> Flat:
    """Takes the arrays and then their `nonzero` tangents. `again`: the function has run before."""

    def pushed(*given: Array) -> Any:
        arrays, tangents = given[: len(nonzero)], given[len(nonzero) :]
        split = _Split(again or function)

        def push() -> Any:
            def varying(*varied: Array) -> Any:
                return split(*merged(nonzero, varied, arrays))

            return jax.jvp(varying, chosen(nonzero, arrays), list(tangents), has_aux=True)

        if again:
            jaxpr, shapes = jax.make_jaxpr(push, return_shape=True)()
            found = jax.tree.unflatten(jax.tree.structure(shapes), Quietly().run(jaxpr, ()))
        reached, outputs, others = found if again else push()
        return None if again else split.result(reached, others), outputs, Note(split.flags)

    return pushed


class _Linearized:
    """One trace of `jax.vjp` of a function. Its equations do not depend on which results are used.

    Attributes:
        jaxpr: From the arrays to the results, and to all that the pullback holds.
        residuals: The positions of those outputs that the pullback holds and that take computing,
            by their places.
        reached: Once the pullback has run, which inputs got a cotangent.
    """

    def __init__(
        self, function: FlatCall, nonzero: Flags, arrays: Sequence[Array], used: Flags | None = None
    ) -> None:
        self.split, self._nonzero = _Split(function, used), nonzero
        self.reached: Flags = (False,) * sum(nonzero)
        self.jaxpr = jax.make_jaxpr(self._flat)(*arrays)
        body, _ = compat.open_jaxpr(self.jaxpr)
        self._places = {
            out: (i, k) for i, eqn in enumerate(body.eqns) for k, out in enumerate(eqn.outvars)
        }
        held = itertools.islice(enumerate(body.outvars), len(self.split.flags), None)
        computed = ((i, atom) for i, atom in held if not isinstance(atom, core.Literal))
        self.residuals = {self._places[atom]: i for i, atom in computed if atom in self._places}

    def _flat(self, *arrays: Array) -> list[Array]:
        def note(_: None, cotangents: Sequence[Array]) -> tuple[Array, ...]:
            self.reached = tuple(not isinstance(x, SymbolicZero) for x in cotangents)
            return tuple(cotangents)

        watched = jax.custom_vjp(lambda *xs: xs)
        watched.defvjp(lambda *xs: (tuple(x.value for x in xs), None), note, symbolic_zeros=True)

        def varying(*varied: Array) -> Any:
            return self.split(*merged(self._nonzero, watched(*varied), arrays))

        reached, pullback, others = jax.vjp(varying, *chosen(self._nonzero, arrays), has_aux=True)
        held, self._structure = jax.tree.flatten(pullback)
        if any(isinstance(x, jax.Ref) for x in held):
            raise NeedsPlainJit("its backward pass uses a jax.Ref")
        return [*merged(self.split.flags, reached, others), *held]

    def checksum(self) -> int:
        """Of the equations alone."""
        body, consts = compat.open_jaxpr(self.jaxpr)
        return checksum(compat.rebuild_jaxpr(self.jaxpr, consts, body.eqns, []))

    def pullback(self, arrays: Sequence[Array], residuals: Mapping[Place, Array]) -> Any:
        """It computes the residuals, unless it is given all."""
        count = len(self.split.flags)
        if not self.residuals.keys() <= residuals.keys():
            return jax.tree.unflatten(self._structure, Quietly().run(self.jaxpr, arrays)[count:])
        body, consts = compat.open_jaxpr(self.jaxpr)
        known = dict(zip((*body.constvars, *body.invars), (*consts, *arrays), strict=True))
        known |= {atom: residuals.get(place) for atom, place in self._places.items()}
        held = [a.val if isinstance(a, core.Literal) else known[a] for a in body.outvars[count:]]
        return jax.tree.unflatten(self._structure, held)


def _is_symbolic(function: Function, arrays: Sequence[Array]) -> bool:
    pairs = zip(function.specs, arrays, strict=True)
    sizes = (pair for spec, x in pairs for pair in zip(spec.shape, x.shape, strict=True))
    return not any(names(size) and isinstance(actual, int) for size, actual in sizes)


def forward(function: Function, nonzero: Flags, recordings: Recordings, keeps: bool) -> Flat:
    """The first half of `jax.vjp`. If it `keeps` residuals, and can, they follow the result."""

    def first_half(*arrays: Array) -> Any:
        recording = recordings.record(arrays)
        traced = _Linearized(recording, nonzero, arrays)
        ops = {eqn.primitive.name for eqn in survey.equations(traced.jaxpr)}
        if "io_callback" in ops or any(isinstance(x, jax.Ref) for x in traced.jaxpr.consts):
            raise NeedsPlainJit("it has side effects, which a backward pass must not repeat")
        outputs, flags = core.jaxpr_as_fun(traced.jaxpr)(*arrays), traced.split.flags
        result = traced.split.tree.unflatten(outputs[: len(flags)])
        if not keeps or "define_size" in ops or not _is_symbolic(function, arrays):
            return result, [], Note(flags, recording=recording)
        note = Note(flags, traced.checksum(), tuple(traced.residuals), recording)
        return result, [outputs[i] for i in traced.residuals.values()], note

    return first_half


def backward(_: Function, nonzero: Flags, function: Playback, used: Flags, first: Note) -> Flat:
    """The second half. It takes the arrays, the residuals and the `used` results' cotangents.

    The residuals serve only if this trace computes them as that of the `first` half did: here the
    code may have needed concrete sizes, say. A cotangent may have more elements than its result.
    """

    def second_half(*given: Array) -> Any:
        count, end = len(nonzero), len(given) - sum(used)
        traced = _Linearized(function, nonzero, given[:count], used)
        is_same = first.forward is not None and first.forward == traced.checksum()
        kept = dict(zip(first.residuals, given[count:end], strict=True)) if is_same else {}
        pullback = traced.pullback(given[:count], kept)
        types = chosen(used, traced.jaxpr.out_avals[: len(used)])
        pairs = zip(map(jnp.asarray, given[end:]), types, strict=True)
        found = pullback([fit(x, kind.shape) for x, kind in pairs])
        return None, chosen(traced.reached, found), Note(traced.reached)

    return second_half


def with_refs(function: Function, refs: Flags) -> Flat:
    """Takes the value of each `jax.Ref` in its place, and returns what each holds afterwards."""

    def pure(*arrays: Array) -> Any:
        made = [*map(jax.new_ref, chosen(refs, arrays))]
        tree, outputs = function(merged(refs, made, arrays))
        return tree.unflatten(outputs), [*map(jax.freeze, made)], Note()

    return pure
