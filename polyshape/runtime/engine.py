"""Makes a model's executables: from the artifact, from the disk cache, or by compiling."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax

from polyshape.bucketing import arrays
from polyshape.lowering import backend, compat
from polyshape.lowering.errors import ArtifactError, FallbackWarning, ShapeError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.runtime import cache, storage
from polyshape.runtime.bundle import Bundle
from polyshape.runtime.placement import Placement, Structs
from polyshape.runtime.program import Program
from polyshape.runtime.variant import Variant
from polyshape.version import VERSION

Capacities: TypeAlias = tuple[tuple[str, int], ...]
# Embedded executables, by the name of their program and their capacities.
Shelf: TypeAlias = Mapping[tuple[str, Capacities], Callable[[], bytes]]
REGISTER = Suggestion("register it, with jax.ffi.register_ffi_target, before ps.load.")


class Recipe(NamedTuple):
    """Names one executable."""

    variant: Variant
    program: Program
    capacities: Capacities

    def sizes(self) -> dict[str, int]:
        """The capacities, in terms of the user's dimensions."""
        variables = self.variant.variables
        return dict(
            (v.dim, v.step * size + v.offset) if (v := variables.get(name)) else (name, size)
            for name, size in self.capacities
        )


@dataclasses.dataclass(frozen=True)
class Options:
    """What `ps.load` takes, besides buckets and the device."""

    on_miss: str = "compile"
    promote: bool = False
    disk: storage.DiskCache | None = None
    max_executables: int = cache.MAX_EXECUTABLES
    memory_budget: int | None = None


class OverBudget(ShapeError):
    """An executable needs more memory than allowed."""


class Executable(NamedTuple):
    """If `compiled` is one step of a call, `waiting` is the bytes of the other steps' weights."""

    compiled: Any
    call: Callable[..., list[Any]]
    waiting: int = 0

    def peak_bytes(self) -> int:
        """XLA's count of one device's arguments, weights, results and scratch space."""
        m = self.compiled.memory_analysis()
        held = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
        return int(held + m.temp_size_in_bytes + self.waiting)


class Engine:
    """Attributes:
    compile_seconds: How long the last compile took; a guess before the first.
    load_seconds: How long the last stored one took to load.
    failed: The executables that could not be made, which the background leaves alone.
    """

    def __init__(
        self, bundle: Bundle, placement: Placement, options: Options, shelf: Shelf | None = None
    ) -> None:
        self.bundle = bundle
        self.placement = placement
        self.options = options
        self.shelf = dict(shelf or {})
        self.executables = cache.Executables(options.max_executables)
        self.compile_seconds = 1.0
        self.load_seconds = 0.0
        self.failed: dict[Recipe, str | None] = {}

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """The x64 mode of the export."""
        x64 = self.bundle.x64
        same = x64 == compat.x64_mode.value
        return contextlib.nullcontext() if same else jax.enable_x64(x64)

    def label(self, variant: Variant, program: Program) -> str:
        """A digest of all, besides capacities and the machine, that an executable depends on."""
        b = self.bundle
        mesh = b.partition and (
            dict(b.partition.axes),
            [*b.partition.params, *b.partition.arguments],
        )
        facts = (self._built(program).digest, list(b.donated), mesh, list(variant.shardings))
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def is_ready(self, recipe: Recipe) -> bool:
        """Whether getting the executable takes no compile."""
        if recipe in self.executables:
            return True
        if self.shelf and (self.label(*recipe[:2]), recipe.capacities) in self.shelf:
            return True
        return self.options.disk is not None and self._file_name(recipe) in self.options.disk

    def ready(self, variant: Variant, *, in_memory: bool) -> list[Recipe]:
        """The padded executables of a variant that are in memory, or else in the artifact."""
        found = [r for r in self.executables.ready() if r.program in variant.padded]
        if in_memory or not self.shelf:
            return found
        programs = {self.label(variant, p): p for p in variant.padded}
        return found + [
            Recipe(variant, programs[label], capacities)
            for label, capacities in list(self.shelf)
            if label in programs
        ]

    def get(self, recipe: Recipe, *, may_compile: bool = True) -> Any:
        return self.executables.ensure(recipe, functools.partial(self._make, recipe, may_compile))

    def for_call(self, recipe: Recipe, real: int, padded: int) -> Any:
        make = functools.partial(self._make, recipe, self.options.on_miss == "compile")
        return self.executables.for_call(recipe, make, real, padded)

    def serialized(self, recipe: Recipe) -> bytes:
        executable = self.get(recipe).compiled
        return self._stored(recipe) or storage.serialize(executable, *self._ports(recipe))

    def _ports(self, recipe: Recipe) -> tuple[Structs, Structs]:
        program = self._built(recipe.program)
        return self.placement.ports(recipe.variant, program, dict(recipe.capacities))

    def _built(self, program: Program) -> Program:
        """What is compiled for a program: itself, or its step."""
        one_cpu = self.placement.mesh is None and self.placement.platform == "cpu"
        rolls = one_cpu and not self.bundle.donated
        return program.rolled.step if program.rolled and rolls else program

    def _executable(self, recipe: Recipe, compiled: Any) -> Executable:
        call, program = compat.dispatcher_of(compiled), recipe.program
        if program.rolled is None or self._built(program) is program:
            return Executable(compiled, call)
        whole, _ = self.placement.ports(recipe.variant, program, dict(recipe.capacities))
        others = (s for i, s in enumerate(whole) if i not in program.rolled.positions[0])
        waiting = sum(s.size * s.dtype.itemsize for s in others)
        return Executable(compiled, program.rolled.caller(call, self._ports(recipe)[0]), waiting)

    def _file_name(self, recipe: Recipe) -> str:
        machine, flags = storage.machine(self.placement.devices), os.environ.get("XLA_FLAGS", "")
        facts = (self.label(*recipe[:2]), recipe.capacities, machine, flags, VERSION)
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def _stored(self, recipe: Recipe) -> bytes | None:
        if self.shelf and (read := self.shelf.get((self.label(*recipe[:2]), recipe.capacities))):
            return read()
        return (
            None if self.options.disk is None else self.options.disk.read(self._file_name(recipe))
        )

    def _make(self, recipe: Recipe, may_compile: bool) -> Any:
        where = format_sizes(recipe.sizes()) or "its only shape"
        refusal = self.failed.get(recipe)
        if refusal is None:
            with self.precision():
                executable = self._load(recipe)
                if executable is None and not may_compile:
                    raise ShapeError(
                        f"No executable is ready for {where}, and on_miss is 'error'.",
                        Suggestion("call model.warmup() before serving, or save with precompile."),
                    )
                executable = self._executable(recipe, executable or self._compile(recipe, where))
            budget = self.options.memory_budget
            if budget is None or executable.peak_bytes() <= budget:
                return executable
            refusal = (
                f"The bucket {where} needs {executable.peak_bytes()} bytes, past the memory "
                f"budget of {budget}."
            )
            cache.remember(self.failed, recipe, refusal)
        raise OverBudget(refusal, Suggestion("send smaller requests, or raise memory_budget."))

    def _load(self, recipe: Recipe) -> Any:
        start, data = time.perf_counter(), self._stored(recipe)
        if data is None:
            return None
        try:
            executable = storage.deserialize(data, self.placement, *self._ports(recipe))
        except (RuntimeError, ValueError) as error:
            self.shelf = {}
            message = f"A saved executable cannot be loaded, and is compiled afresh: {error}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            return None
        self.load_seconds = time.perf_counter() - start
        self.executables.count(loads=1)
        return executable

    def _compile(self, recipe: Recipe, where: str) -> Any:
        program, capacities = self._built(recipe.program), dict(recipe.capacities)
        cache.log_compile(self.bundle.name, f"first use of {where}")
        start = time.perf_counter()
        arguments, results = self._ports(recipe)
        inner = [spec.at(capacities) for spec in program.layout.arguments]

        def polyshape(*inputs: Any) -> list[Any]:
            outputs = program(capacities, *map(arrays.fit, inputs, inner))
            return [arrays.fit(x, r.shape) for x, r in zip(outputs, results, strict=True)]

        # JAX warns of a donation that no result can use, and a bucket is not the user's doing.
        spare, donated = [(r.shape, r.dtype) for r in results], []
        for i in (
            len(arguments) - len(self.bundle.signature.arrays) + i for i in self.bundle.donated
        ):
            if (kind := (arguments[i].shape, arguments[i].dtype)) in spare:
                spare.remove(kind)
                donated.append(i)
        try:
            executable = backend.compile_function(polyshape, arguments, results, donated)
        except Exception as error:
            cache.remember(self.failed, recipe, None)
            if re.search(r"No (FFI handler|registered implementation)", str(error)):
                raise ArtifactError(f"A custom-call target is missing: {error}", REGISTER) from None
            raise
        self.compile_seconds = time.perf_counter() - start
        self.executables.count(compiles=1)
        if self.options.disk is not None:
            self.options.disk.write(
                self._file_name(recipe), storage.serialize(executable, arguments, results)
            )
        return executable
