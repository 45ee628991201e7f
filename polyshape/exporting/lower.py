"""Lowers one trace to StableHLO programs, falling back where padding or refinement fails.

Every program is lifted and refined once here, so that a failure shows at export, not in service.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.bucketing import survey
from polyshape.bucketing.arrays import is_key
from polyshape.bucketing.extents import from_jax
from polyshape.bucketing.policies import Policy
from polyshape.bucketing.rows import Rows
from polyshape.bucketing.site import Unpaddable
from polyshape.exporting.growth import growing_axes
from polyshape.exporting.rolling.step import find_step
from polyshape.inputs.signature import Signature
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX, Condition, Size, names, product, var
from polyshape.lowering.errors import Error, ExportError, RefinementError, ShapeError, Suggestion
from polyshape.runtime.cache import logger
from polyshape.runtime.explain import BY_POLICY
from polyshape.runtime.plan import capacities_at
from polyshape.runtime.program import Program
from polyshape.runtime.rolled import Rolled
from polyshape.runtime.variant import Variant
from polyshape.tracing import frames, staging
from polyshape.tracing.observer import make_scope
from polyshape.tracing.staging import Staged
from polyshape.tracing.trace import Report, Trace, fewest

MAX_BAKED = 256
_MAX_SHARED = 1024


@dataclasses.dataclass(frozen=True)
class Settings:
    signature: Signature
    policies: Mapping[str, Policy]
    platforms: tuple[str, ...]
    strip_debug: bool


class CannotLower(Exception):
    """Neither a padded nor an exact program can be made. `fix` is the advice, if a max would do."""

    def __init__(
        self, error: Exception, location: str | None, fix: Suggestion | None = None
    ) -> None:
        super().__init__(error)
        self.error = error
        self.location = location
        self.fix = fix


def failure_location(error: Exception) -> str | None:
    return error.location if isinstance(error, Error) else frames.error_location(error)


def _export(jitted: Any, specs: Sequence[Any], platforms: Sequence[str]) -> jax.export.Exported:
    with compat.short_locations():
        try:
            return jax.export.export(jitted, platforms=platforms)(*specs)
        except ValueError as error:
            # JAX vouches only for its own kernels. A user's are the user's to keep compatible.
            targets = re.findall(r'custom_call @(?:"([^"]*)"|([\w.$-]+))', str(error))
            if "compatibility guarantees" not in str(error) or not targets:
                raise
        allowed = [jax.export.DisabledSafetyCheck.custom_call(a or b) for a, b in targets]
        return jax.export.export(jitted, platforms=platforms, disabled_checks=allowed)(*specs)


def _lower(
    program: Program, fn: Any, specs: Sequence[Any], dims: Mapping[str, Any]
) -> Callable[[], Any]:
    """Gives a program its module. Returns a function that gives the jaxpr behind it."""
    carrier = jax.ShapeDtypeStruct((0, *(dims[name] for name in program.ranges)), np.int8)
    specs = [*[carrier] * program.carrier, *specs]
    jitted = jax.jit(lambda *args: fn(*args[program.carrier :]), keep_unused=True)
    exported = _export(jitted, specs, program.platforms)
    program.module, program.devices = bytes(exported.mlir_module_serialized), exported.nr_devices
    return lambda: compat.plain_jaxpr(jitted.trace(*specs))


def _rolled(whole: Program, traced: Callable[[], Any], dims: Mapping[str, Any]) -> Rolled | None:
    step = find_step(traced, whole.carrier, whole.layout, whole.ranges)
    if step is None:
        return None
    program = Program(b"", ("cpu",), step.layout, whole.ranges, whole.baked, whole.carrier)
    _lower(program, step, step.specs, dims)
    program.prepare({name: low for name, (low, _) in whole.ranges.items()})
    return Rolled(program, step.positions)


@contextlib.contextmanager
def _optional(kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.info("There is no %s program: %r", kind, frames.summary(error))


class Lowering:
    """The programs of one trace."""

    def __init__(self, trace: Trace, settings: Settings) -> None:
        self.trace = trace
        self._settings = settings
        self._variables = trace.region.variables
        self._sizes = {name: trace.observer.point[name] for name in settings.signature.dims}
        self._variant = staging.to_variant(trace)
        self.constants = staging.large_constants(trace)
        self._refuse_callbacks()

    def variant(self) -> Variant:
        variant, policies = self._variant, self._settings.policies
        reports = {
            n: BY_POLICY for n, v in self._variables.items() if policies[v.dim].kind == "exact"
        }
        failure: Exception | None = None
        fix = None
        while padded := [name for name in self._variables if name not in reports]:
            try:
                variant.padded = [self._program(padded, {})]
                break
            except Unpaddable as error:
                blamed = staging.blame(self.trace, error)
                # An op with an inner program of exact sizes can only be copied with all exact.
                guilty = blamed if blamed.keys() & set(padded) else padded
                report = Report("exact", error.reason, frames.equation_location(*error.eqns))
                reports = dict.fromkeys(guilty, report) | reports
            except ExportError:
                raise
            except Exception as error:
                failure = error
                fix = self._bake(padded, error, reports)
                break
        try:
            variant.exact = self._program([], {})
        except Unpaddable as error:
            staging.blame(self.trace, error)
            raise CannotLower(error, frames.equation_location(*error.eqns)) from None
        except ExportError:
            raise
        except Exception as error:
            if not variant.padded:
                cause = failure or error
                places = [failure_location(cause), *(r.location for r in reports.values())]
                raise CannotLower(cause, next(filter(None, places), None), fix) from None
            variant.exact = frames.summary(error)
        variant.reports |= {self._variables[name].dim: report for name, report in reports.items()}
        return variant

    def add_fast_paths(self, *, batched: bool) -> None:
        """Adds the programs for `map` and for growing caches. Calls can do without either."""
        variant, trace = self._variant, self.trace
        if trace.fixed or any(program.baked for program in variant.padded):
            return
        padded = variant.padded[0].layout.padded if variant.padded else ()
        if growing := growing_axes(trace, padded):
            with _optional("growing"):
                variant.growing = self._program(padded, {}, growing=growing)
        ends = (*trace.jaxpr.in_avals, *trace.jaxpr.out_avals)
        if not batched or any(
            is_key(aval.dtype) or aval.dtype == jax.dtypes.float0 for aval in ends
        ):
            return
        if survey.changes_under_vmap(trace.jaxpr):
            return
        variant.rows = next(filter(self._has_independent_rows, padded), None)
        baked = {}
        if variant.rows is not None:
            # An argument without rows is copied to each of them, so it had better be small.
            rows = self._variables[variant.rows]
            counts = (product(s.shape) for s in self._settings.signature.arrays.values())
            shared = [count for count in counts if rows.dim not in names(count)]
            if all(isinstance(count, int) and count <= _MAX_SHARED for count in shared):
                baked = {variant.rows: rows.at(1)}
        lanes = "lanes"
        while lanes in (*trace.observer.dims, *self._sizes):
            lanes += "_"
        with _optional("batched"):
            variant.batched = self._program(padded, baked, lanes=lanes)

    def _has_independent_rows(self, name: str) -> bool:
        variable, trace = self._variables[name], self.trace
        signature = self._settings.signature
        dim = signature.dims[variable.dim]
        conditions = (*signature.constraints, *(guard.condition for guard in trace.guards))
        # Every count of rows from 1 up must be one that this variant takes.
        if dim.low > 1 or dim.multiple_of > 1 or dim.sizes or trace.observer.computed:
            return False
        if any(
            dim.name in c.names and c != Condition.of(var(dim.name), ">", 0) for c in conditions
        ):
            return False
        rows = Rows(dim.name, lambda size: trace.region.in_dimensions(from_jax(size)))
        return rows.independent(trace.jaxpr)

    def _refuse_callbacks(self) -> None:
        for eqn in survey.equations(self.trace.jaxpr):
            name = eqn.primitive.name
            debug = name in survey.DEBUG_EFFECTS
            if name in survey.CALLBACKS and not (debug and self._settings.strip_debug):
                strip = Suggestion(
                    "leave debug callbacks out with strip_debug=True.", {"strip_debug": True}
                )
                raise ExportError(
                    f"{name} calls back into Python, which cannot be saved.",
                    *[strip] * debug,
                    Suggestion("use ps.jit, which runs callbacks."),
                    location=frames.equation_location(eqn),
                )

    def _program(
        self,
        padded: Sequence[str],
        baked: Mapping[str, int],
        *,
        growing: Mapping[str, tuple[Size, Size]] | None = None,
        lanes: str | None = None,
    ) -> Program:
        trace, settings, growing = self.trace, self._settings, growing or {}
        grown = {size: size + amount for size, amount in growing.values()}
        staged = Staged(trace, padded, self.constants, settings.strip_debug, grown)
        layout = staged.layout
        ranges = {n: (v.low, v.high) for n, v in self._variables.items() if n not in baked}
        dims: dict[str, Any]
        if padded:
            # Capacities live in a fresh scope: they do not meet the relations that true sizes do.
            exact = ranges.keys() - set(padded)
            relations = [c for c in trace.region.relations if c.names <= exact]
            dims = make_scope(ranges, relations) | dict(baked)
        else:
            dims = trace.observer.dims | {"": trace.observer.scope}
        capacities = capacities_at(self._variant, layout, self._sizes, self._buckets()) | dict(
            baked
        )
        run: Any = functools.partial(staged, dims, same_scope=not padded)
        if lanes is not None:
            (dims[lanes],) = jax.export.symbolic_shape(lanes, scope=dims[""])
            ranges[lanes], capacities[lanes] = (1, INT32_MAX), 2
            shared = len(layout.inputs) - len(settings.signature.arrays)
            axes = [0] * bool(padded) + [None] * shared + [0] * len(settings.signature.arrays)
            run = jax.vmap(run, tuple(axes), axis_size=dims[lanes])
            layout = layout.batched(lanes, shared)
        program = Program(b"", settings.platforms, layout, ranges, baked, carrier=bool(ranges))
        program.grown = {name: amount for name, (_, amount) in growing.items()}
        with trace.active():
            specs = [
                jax.ShapeDtypeStruct(staged.shape(s, dims), s.dtype, weak_type=s.weak_type)
                for s in layout.arguments
            ]
            traced = _lower(program, run, specs, dims)
        try:
            program.prepare(capacities)
        except ShapeError as error:
            if "int32" not in error.reason:  # Smaller sizes may well fit.
                raise RefinementError(error.reason, location=error.location) from None
        ordinary = padded and not growing and (lanes or not baked)
        if ordinary and "cpu" in settings.platforms and program.devices == 1:
            with _optional("rolled"), trace.active():
                program.rolled = _rolled(program, traced, dims)
        return program

    def _buckets(self) -> dict[str, int]:
        dims, policies = self._settings.signature.dims, self._settings.policies
        return {
            n: size if policies[n].per else policies[n].capped(size, dims[n].high)
            for n, size in self._sizes.items()
        }

    def _bake(
        self, padded: Sequence[str], error: Exception, reports: dict[str, Report]
    ) -> Suggestion | None:
        """Lowers at each bucket's static size, or else makes the variables exact and says why."""
        signature, policies = self._settings.signature, self._settings.policies
        buckets = self._buckets()

        def works(names: set[str]) -> Program | None:
            try:
                variables = (self._variables[name] for name in sorted(names))
                capacities = (v.at(buckets[v.dim]) for v in variables)
                return self._program(padded, dict(zip(sorted(names), capacities, strict=True)))
            except Exception:
                return None

        bounded_first = sorted(
            padded, key=lambda n: not signature.dims[self._variables[n].dim].bounded
        )
        chosen, sample = fewest(bounded_first, works)
        reason = f"symbolic lowering or refinement failed ({frames.summary(error)})"
        location = failure_location(error)
        options: dict[str, list[int]] = {}
        unbounded = []
        for name in sorted(chosen):
            v = self._variables[name]
            dim = signature.dims[v.dim]
            if not dim.bounded:
                unbounded.append(dataclasses.replace(dim, max=max(buckets[v.dim], 128)))
                continue
            every = policies[v.dim].between(v.step * v.low + v.offset, dim.high)
            every = (policies[v.dim].capped(s, dim.high) for s in dim.sizes) if dim.sizes else every
            options[name] = sorted({v.at(b) for b in itertools.islice(every, MAX_BAKED + 1)} - {0})
        fix = None
        if sample is not None and unbounded:
            fix = signature.suggest(
                "give the buckets an end, so that each can be lowered:", *unbounded
            )
        elif sample is not None and math.prod(map(len, options.values())) > MAX_BAKED:
            fix = Suggestion(f"use at most {MAX_BAKED} combinations of buckets.")
        elif sample is not None:
            self._variant.padded = [
                self._program(padded, dict(zip(options, capacities, strict=True)))
                for capacities in itertools.product(*options.values())
            ]
            reports |= dict.fromkeys(chosen, Report("baked", reason, location))
            return None
        reports |= dict.fromkeys(
            padded, Report("exact", reason + (f"; {fix.text}" if fix else ""), location)
        )
        return fix
