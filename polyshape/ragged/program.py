"""What the op of `op.py` runs: a jaxpr of one example, and the forms of its inputs and outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from polyshape.bucketing import arrays, expansion, survey
from polyshape.bucketing.rules.computed import DEFINES_SIZE
from polyshape.bucketing.site import Unpaddable
from polyshape.frontend import frames, meshes, replay
from polyshape.frontend.raising import checked
from polyshape.frontend.reporting import with_report
from polyshape.frontend.symbolic import observer
from polyshape.frontend.symbolic.tracing import resumed
from polyshape.inputs.dim import Dim
from polyshape.inputs.ragged import Room, Space
from polyshape.ir.checks import Check
from polyshape.ir.content import Composed
from polyshape.ir.trace import Trace
from polyshape.ir.wording import in_users_words, shown
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX, names
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.lifted import past_int32
from polyshape.lowering.types import Array, Aval, Jaxpr
from polyshape.ragged.frame import Frame, Shapes
from polyshape.ragged.interpreter import BatchInterpreter
from polyshape.ragged.values import Form, Value, held_shape

_T = TypeVar("_T")
ONE_AT_A_TIME = Suggestion("call ps.jit of the function on one example at a time.")


def batch_operands(members: Array, sizes: Mapping[str, Array], space: Space) -> list[Array]:
    """The first operands of the op. Any data-dependent variables that are known follow them."""
    carriers = (space.rooms[name].carrier(space.block, jnp.zeros) for name in space.dims)
    return [members, *(sizes[name] for name in space.dims), *carriers]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program(Composed):
    """One jaxpr, and how its arrays are held.

    Attributes:
        trace: It gives the variables of the jaxpr's sizes. Its own jaxprs are not used.
        outputs: None stands for the form in which an output happens to be made.
        is_partial: Whether some examples may not be members, since they have another trace.
        known: The data-dependent variables that it is given, and `defined` those that it returns.
        mesh: The abstract mesh of the context in which the jaxpr was traced.
        outer: How many leading axes `jax.vmap` has given to all operands and results.
    """

    trace: Trace
    dims: Mapping[str, Dim]
    jaxpr: Jaxpr
    inputs: tuple[Form, ...]
    outputs: tuple[Any, ...]
    is_partial: bool
    defined: tuple[str, ...]
    mesh: Any
    known: tuple[str, ...] = ()
    outer: int = 0
    # The jaxpr on a batch and the forms of its outputs. Programs made from this one share it.
    _lowered: dict[Hashable, tuple[Jaxpr, tuple[Form, ...]]] = dataclasses.field(
        default_factory=dict
    )

    def __repr__(self) -> str:
        return f"{self.jaxpr}"

    def parts(self) -> tuple[object, ...]:
        trace = self.trace
        sizes = trace.symbols, trace.computed, trace.aliases, trace.deferred, self.dims
        forms = self.inputs, self.outputs, self.is_partial, self.defined, self.known, self.outer
        return self.jaxpr, repr(sizes), repr(forms)

    @property
    def effects(self) -> frozenset[Any]:
        return frozenset(self.jaxpr.effects) - {DEFINES_SIZE}

    def split(self, operands: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T]]:
        """The batch, and the inputs of the jaxpr."""
        count = len(operands) - len(self.inputs)
        return operands[:count], operands[count:]

    def frame(self, batch: Sequence[Array]) -> Frame:
        count = len(self.dims)
        members, sizes, counts = batch[0], batch[1 : 1 + count], batch[1 + 2 * count :]
        rooms = dict(zip(self.dims, map(Room.of, batch[1 + count :]), strict=False))
        space = Space(self.dims, rooms, members.shape[-1])
        known = dict(zip((*self.dims, *self.known), (*sizes, *counts), strict=True))
        return Frame(self.trace, space, known, members if self.is_partial else None)

    def result_types(self, operands: Sequence[Aval]) -> list[Aval]:
        count, members = len(self.dims), operands[0]
        rooms = dict(zip(self.dims, map(Room.of, operands[1 + count :][:count]), strict=True))
        shapes = Shapes(self.trace, Space(self.dims, rooms, members.shape[-1]), self.is_partial)
        types = []
        for aval, form in zip(self.jaxpr.out_avals, self.outputs, strict=True):
            shape = (*members.shape[:-1], *held_shape(shapes, shapes.shape_of(aval), form))
            types.append(jax.core.ShapedArray(shape, aval.dtype, aval.weak_type))
        return [*types, *[jax.core.ShapedArray(members.shape, np.int32)] * len(self.defined)]

    def resolved(self, operands: Sequence[Aval]) -> Program:
        """The program with a form for each output."""
        jaxpr, forms = self._on_one_block(operands)
        self._lowered[self._key(operands, forms)] = jaxpr, forms
        return dataclasses.replace(self, outputs=forms)

    def __call__(self, *operands: Array) -> list[Array]:
        """The op in terms of ordinary ones."""
        jaxpr, _ = self._on_one_block([*map(jax.typeof, operands)])
        in_turn = self.outer and (jaxpr.effects or any(map(_calls_back, jaxpr.eqns)))

        def on_one_block(given: Sequence[Array]) -> Any:
            return core.jaxpr_as_fun(jaxpr)(*given)

        fn: Callable[..., Any] = on_one_block
        for _ in range(self.outer):
            fn = functools.partial(lax.map, fn) if in_turn else jax.vmap(fn)
        with _unwatched():
            return list(fn(operands))

    def _key(self, operands: Sequence[Aval], outputs: Hashable) -> Hashable:
        types = ((str(a.shape[self.outer :]), a.dtype, a.weak_type) for a in operands)
        scopes = (n.scope for a in operands for n in a.shape if type(n) is compat.DimExpr)
        return (
            self.jaxpr,
            self.trace,
            self.inputs,
            outputs,
            *types,
            *scopes,
            jax.sharding.get_abstract_mesh(),
        )

    def _on_one_block(self, operands: Sequence[Aval]) -> tuple[Jaxpr, tuple[Form, ...]]:
        key = self._key(operands, self.outputs)
        forms: list[Form] = []
        if key in self._lowered:
            return self._lowered[key]
        types = [
            jax.core.ShapedArray(a.shape[self.outer :], a.dtype, a.weak_type) for a in operands
        ]

        def on_members(batch: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
            frame = self.frame(batch)
            taken = zip(body.in_avals, self.inputs, inputs, strict=True)
            values = [Value(frame, frame.shape_of(aval), form, x) for aval, form, x in taken]
            results = BatchInterpreter(frame, Form.SUMMED in self.outputs, {}).run(
                frame, body, values
            )
            _refuse_wrapping(frame, body)
            pairs = [*zip(results, self.outputs, self.jaxpr.out_avals, strict=False)]
            forms[:] = [form or x.form for x, form, _ in pairs]
            # What goes to a derivative keeps its garbage. Nothing else may see any.
            keeps = not compat.is_debugging()
            made = (
                x.held(x.form) if keeps and form is None else x.cleaned(form or x.form)
                for x, form, _ in pairs
            )
            pairs_made = zip(made, self.jaxpr.out_avals, strict=True)
            found = [compat.with_weak_type(x, aval.weak_type) for x, aval in pairs_made]
            found += [frame.variables[name] for name in self.defined]
            if not checks:
                return found
            return checked(checks, results[len(pairs)].cleaned(Form.LANES).max(initial=0), found)

        try:
            with _unwatched(), resumed(self.trace), in_users_words(self.trace.variables):
                body, checks = self._plain()
                jaxpr = _pruned(jax.make_jaxpr(on_members)(*self.split(types)))
                if self.is_partial:
                    jaxpr = jax.make_jaxpr(functools.partial(_if_any_member, jaxpr))(*types)
        except Unpaddable as error:
            raise ExportError(
                f"ps.vmap cannot run the function on a batch: {error.reason}.",
                ONE_AT_A_TIME,
                location=frames.equation_location(*error.eqns),
            ) from None
        self._lowered[key] = jaxpr, tuple(forms)
        return self._lowered[key]

    def _plain(self) -> tuple[Jaxpr, Sequence[Check]]:
        """The jaxpr in ops that have mask rules, with no shardings in its types; and its checks."""
        with compat.with_meshes(self.mesh, compat.current_meshes()[1]):
            jaxpr = expansion.expanded(replay.without_high_level_ops(self.jaxpr))
        jaxpr = meshes.untyped(jaxpr)
        if not self.trace.computed:
            return jaxpr, ()
        jaxpr, reporter = with_report(self.trace, jaxpr, ())
        return jaxpr, reporter.checks


def _refuse_wrapping(frame: Frame, body: Jaxpr) -> None:
    """Python's arithmetic on a count never wraps, and a batch has no run that could check ours."""
    for size in survey.intermediates(body) if frame.trace.computed else ():
        if names(size) & frame.trace.computed.keys():
            most = frame.capacity(size)
            if isinstance(most, int) and most > INT32_MAX:
                raise past_int32(f"The most that {shown(size, {})} may be", most, {}, None)


def _calls_back(eqn: Any) -> bool:
    return survey.runs_any(eqn, survey.CALLBACKS) or survey.differs_in_lanes(eqn)


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """The batch's code is right at all capacities, and the same in each shard of a `shard_map`."""
    outer = observer.current.get()
    with outer.paused() if outer else contextlib.nullcontext(), compat.check_vma(False):
        yield


def _pruned(closed: Jaxpr) -> Jaxpr:
    """Without the forms and the sums that nothing has asked for."""
    jaxpr, consts = compat.open_jaxpr(closed)
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return compat.rebuild_jaxpr(closed, consts, live.eqns, jaxpr.outvars)


def _if_any_member(jaxpr: Jaxpr, *operands: Array) -> list[Array]:
    def blank() -> list[Array]:
        made = ((arrays.zeros(a.shape, a.dtype), a.weak_type) for a in jaxpr.out_avals)
        return [compat.with_weak_type(*pair) for pair in made]

    results: list[Array] = lax.cond(
        operands[0].any(), lambda: core.jaxpr_as_fun(jaxpr)(*operands), blank
    )
    return results
