"""Keeps the jaxprs of a forward pass, so that the backward pass runs none of the user's Python.

By then a loop variable or a global may have changed. The backward pass is traced like any function,
at real ints and with symbolic sizes, but each of its runs takes up where one of the forward pass
left off: in the same scope, with the same guards, and with that run's jaxpr for the function.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

import jax
from jax.extend import core

from polyshape.frontend.check.numbering import Numbering
from polyshape.frontend.check.parameters import array_checksum
from polyshape.frontend.function import Function
from polyshape.frontend.symbolic import observer
from polyshape.frontend.symbolic.observer import Observer
from polyshape.inputs.metadata import Opaque
from polyshape.inputs.trees import Tree
from polyshape.ir.sizes import Report, Symbols
from polyshape.jitting.constants import with_own_constants
from polyshape.lowering import compat
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array, Aval, DType, Jaxpr
from polyshape.runtime.arrays.weights import on_device
from polyshape.tables import Table


@dataclasses.dataclass(frozen=True, eq=False)
class Recording(Opaque):
    """One run of a function, within the trace that `observer` watched."""

    observer: Observer
    jaxpr: Jaxpr
    tree: Tree

    @property
    def ints(self) -> dict[str, int]:
        """The dimensions that it saw as ints."""
        sizes = self.observer.symbols.sizes
        return {name: size for name, size in sizes.items() if isinstance(size, int)}

    @property
    def is_real(self) -> bool:
        return not self.observer.symbols.variables

    def holds(self, sizes: Mapping[str, int]) -> bool:
        facts = (fact.condition for fact in self.observer.facts)
        is_there = all(sizes[name] == size for name, size in self.ints.items())
        return is_there and all(c.holds(sizes) for c in facts if c.names <= sizes.keys())

    def __call__(self, arrays: Sequence[Array]) -> tuple[Tree, list[Array]]:
        return self.tree, core.jaxpr_as_fun(self.jaxpr)(*arrays)


class Recordings:
    """The recent runs of one function."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._table: Table[Hashable, Recording] = Table(256)
        self._copies: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()

    def record(self, arrays: Sequence[Array]) -> Recording:
        """Runs the function, on arrays of these types."""
        watching, trees = observer.current.get() or Observer(Symbols({}, {}, ()), [], {}), []

        def flat(*inputs: Array) -> list[Array]:
            tree, outputs = self.function(inputs)
            trees.append(tree)
            return outputs

        def place(x: Array) -> Array:
            """Weights are copied once, and not for each run."""
            copy = self._copies.get(key := (x.shape, x.dtype, array_checksum(x)))
            if copy is None:
                copy = self._copies[key] = on_device(x)
                added.append(x.nbytes)
            return copy

        added: list[int] = []
        jaxpr = with_own_constants(
            jax.make_jaxpr(self.function.named(flat))(*map(jax.typeof, arrays)), place
        )
        self.keep(made := Recording(watching, jaxpr, trees[-1]), sum(added))
        return made

    def keep(self, recording: Recording, size: int = 0) -> None:
        """Makes it the one to use at its sizes."""
        watching = recording.observer
        path = frozenset(
            f.condition for f in watching.facts if f.condition.names & watching.computed.keys()
        )
        key = (*recording.ints.items(), bool(watching.mirrored), path)
        self._table.put(key if recording.is_real else recording, recording, size)

    def newest(self) -> list[Recording]:
        listed = reversed(self._table.copy().values())
        return [r for r in listed if not r.observer.doubts.listed()]


class Changed(ExportError):
    """A backward pass needs the function's Python, which is no longer what the call ran."""


@dataclasses.dataclass(frozen=True)
class Playback:
    """The function as a backward pass sees it. It is an `Earlier`.

    Attributes:
        reports: The dimensions that the forward pass needed as ints.
        used: The recording of the call, unless each size has its own.
    """

    recordings: Recordings
    reports: tuple[tuple[str, Report], ...]
    used: Recording | None

    @property
    def fixed(self) -> dict[str, Report]:
        return dict(self.reports)

    def run_at(
        self, sizes: Mapping[str, int], fixed: Collection[str], mirrored: bool = False
    ) -> Observer | None:
        for r in self._listed():
            wanted = r.observer.symbols.sizes.keys() & set(fixed)
            fits = r.ints.keys() >= wanted if r is self.used else r.ints.keys() == wanted
            if fits and bool(r.observer.mirrored) == mirrored and r.holds(sizes):
                return r.observer
        return None

    def real_sizes(self) -> list[dict[str, int]]:
        return [r.ints for r in self._listed() if r.is_real]

    def __call__(self, arrays: Sequence[Array]) -> tuple[Tree, list[Array]]:
        watching, types = observer.current.get(), _types(map(jax.typeof, arrays))
        for r in self._listed():
            is_plain = not r.observer.dims and not r.observer.mirrored
            is_taken_up = (
                r.observer is watching.earlier if watching and watching.earlier else is_plain
            )
            if is_taken_up and _types(r.jaxpr.in_avals) == types:
                return r(arrays)
        self._check_unchanged()
        return self.recordings.function(arrays)

    def _listed(self) -> list[Recording]:
        """Those that take the call's path, where that depends on data."""
        counts = (
            {n: self.used.observer.point[n] for n in self.used.observer.computed}
            if self.used
            else {}
        )
        others = (
            r
            for r in self.recordings.newest()
            if not counts or r.holds({**r.observer.point, **counts})
        )
        return [*([self.used] if self.used else []), *others]

    def _check_unchanged(self) -> None:
        """For a run that the forward pass has not made, as when only the gradient needs an int."""
        real = [r for r in self._listed() if r.is_real and not r.observer.mirrored]
        real.sort(key=lambda r: self.used is not None and not r.holds(self.used.observer.point))
        for before in real[:1]:
            watching = Observer(before.observer.symbols, [], before.observer.point)
            flat = jax.make_jaxpr(lambda *arrays: self.recordings.function(arrays)[1])
            with compat.top_level(), watching.active():
                now = flat(*before.jaxpr.in_avals)
            at = Numbering()
            old, new = ([*map(at.key, at.read(x, watching.point))] for x in (before.jaxpr, now))
            if old == new:
                return
        raise Changed(
            "This backward pass has to trace the function again, which no longer computes what it "
            "did at the call: it draws random numbers in Python, or a value that it closes over "
            "has changed.",
            Suggestion("pass such values as arguments."),
        )


def _types(avals: Iterable[Aval]) -> list[tuple[str, DType, bool]]:
    return [(str(a.shape), a.dtype, a.weak_type) for a in avals]
