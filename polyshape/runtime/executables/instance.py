"""An instance: a program with a capacity for each variable, which is what gets compiled."""

from __future__ import annotations

import abc
import functools
import hashlib
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from polyshape.ir.package import Package
from polyshape.ir.program import Program
from polyshape.ir.variant import Variant
from polyshape.ir.wording import in_users_words
from polyshape.logs import log_compile
from polyshape.lowering import backend, compat
from polyshape.lowering.errors import ArtifactError, SpecError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.placement import Placement, Structs
from polyshape.runtime.executables import storage

# The name of an executable in a file: its program's `label`, and its capacities.
Address: TypeAlias = tuple[str, tuple[tuple[str, int], ...]]
REGISTER = Suggestion("register it, with jax.ffi.register_ffi_target, before ps.load.")


class Executable(NamedTuple):
    """Compiled code.

    Attributes:
        call: From the inputs of a layout to its outputs.
        compiled: JAX's object behind it.
        workspace: The bytes that the kernels hold beside XLA's, if the true sizes fill the bucket.
    """

    call: Callable[..., list[Array]]
    compiled: Any = None
    workspace: int = 0

    def peak_bytes(self) -> int:
        """One device's arguments, weights, results and scratch space."""
        m = self.compiled.memory_analysis()
        held = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
        return int(held + m.temp_size_in_bytes + self.workspace)


class Instance(abc.ABC):
    """A program at given capacities.

    Attributes:
        key: Equal for two instances only if one executable serves both.
        targets: The shapes that the executable takes the arguments in.
        elements: How many the dynamic ones have, padding included.
        is_final: Whether no data can make a call run again, so that it may donate its arguments.
        constants: Weights that the program itself holds.
        is_placed: Whether it runs anywhere but on JAX's default device.
        uses_kernels: Whether it calls the CPU kernels, and takes its variant's weights packed.
    """

    key: Hashable
    constants: Sequence[Array] = ()
    is_placed = False
    uses_kernels = False

    def __init__(
        self, package: Package, variant: Variant, program: Program, capacities: Mapping[str, int]
    ) -> None:
        self._package = package
        self.variant = variant
        self.program = program
        self.capacities = capacities
        has_room = not variant.sized or variant.with_most_room(capacities) == capacities
        self.is_final = has_room and not (variant.deferred and variant.may_repeat)
        self.targets = [spec.at(capacities) for spec in program.layout.arguments]
        self.elements = sum(math.prod(self.targets[i]) for i in package.signature.dynamic_positions)

    def sizes(self) -> dict[str, int]:
        """The capacities, in terms of the user's dimensions."""
        sizes = {}
        for name, capacity in self.capacities.items():
            if variable := self.variant.variables.get(name):
                sizes[variable.dim] = variable.size(capacity)
            elif name in self.variant.sized:
                sizes[name.rpartition("_plus1")[0]] = capacity - 1
            else:
                sizes[name] = capacity
        return sizes

    def __str__(self) -> str:
        return format_sizes(self.sizes()) or "its only shape"

    def place(self, arguments: list[Array]) -> list[Array]:
        """Moves padded arguments to where the executable takes them."""
        return arguments

    def place_own(self, x: Array) -> Array:
        """An input that many calls share, on the device where that saves each a transfer."""
        return x if self.is_placed else compat.to_default_device(x)

    def warm(self, executable: Executable, examples: Sequence[Array]) -> None:  # noqa: B027
        """Does what the executable would put off until it is called with arrays like these."""

    @abc.abstractmethod
    def compile(self) -> Executable: ...


def _uses_kernels(placement: Placement, variant: Variant, program: Program) -> bool:
    return placement.uses_kernels(variant) and program is not variant.program("exact")


def label(package: Package, placement: Placement, variant: Variant, program: Program) -> str:
    """A digest of what is compiled. Files name their executables by it, so it must not change."""
    split = package.partition
    mesh = split and (dict(split.axes), [*split.params, *split.arguments])
    facts = (program.module.digest, list(package.donated), mesh, list(variant.shardings))
    kernels = ", with kernels" if _uses_kernels(placement, variant, program) else ""
    return hashlib.sha256(f"{facts!r}{kernels}".encode()).hexdigest()[:32]


class ModuleInstance(Instance):
    """An instance of a lowered program. Its executable can be saved."""

    def __init__(
        self,
        package: Package,
        placement: Placement,
        variant: Variant,
        program: Program,
        capacities: Mapping[str, int],
    ) -> None:
        super().__init__(package, variant, program, capacities)
        self.placement = placement
        self.is_placed = placement.explicit
        self.uses_kernels = _uses_kernels(placement, variant, program)
        self.address: Address = (
            label(package, placement, variant, program),
            tuple(capacities.items()),
        )
        self.key = hashlib.sha256(repr((self.address, program.layout)).encode()).digest()
        if placement.mesh is not None:
            self.targets = [struct.shape for struct in program.layout.split(self._types[0])[2]]

    @functools.cached_property
    def _types(self) -> tuple[Structs, Structs]:
        """What is compiled takes and returns these."""
        return self.placement.types(self.variant, self.program.layout, self.capacities)

    def place(self, arguments: list[Array]) -> list[Array]:
        return self.placement.place(arguments)

    def compile(self) -> Executable:
        log_compile(self._package.name, f"first use of {self}")
        if self.placement.can_run:
            return self._executable(self._compile("polyshape"))
        with compat.no_persistent_cache_writes():  # It is not tuned, and cannot be read back.
            return self._executable(self._compile("polyshape"))

    def _run(self, inputs: Sequence[Array], shapes: Sequence[Sequence[int]]) -> list[Array]:
        """What is compiled. A mesh has even shards, so `shapes` may be more than the capacities."""
        return self.program.inline(self.capacities, inputs, shapes, kernels=self.uses_kernels)

    def _donated(self) -> Sequence[int]:
        return self._package.donated if self.is_final else ()

    def _compile(self, name: str) -> jax.stages.Compiled:
        program, (inputs, outputs) = self.program, self._types

        def run(*given: Array) -> list[Array]:
            return self._run(given, [kind.shape for kind in outputs])

        run.__name__ = name
        # JAX warns of a donation that no result can use, and a bucket is not the user's doing.
        spare, donated = [(kind.shape, kind.dtype) for kind in outputs], []
        for i in map(program.layout.position, self._donated()):
            if (kind := (inputs[i].shape, inputs[i].dtype)) in spare:
                spare.remove(kind)
                donated.append(i)
        try:
            with (
                backend.precision(self._package.x64),
                self.placement.as_default(),
                in_users_words(self.variant.variables),
            ):
                return backend.compile_function(run, inputs, outputs, donated)
        except jax.errors.JaxRuntimeError as error:
            if re.search(r"No (FFI handler|registered implementation)", str(error)):
                raise ArtifactError(f"A custom-call target is missing: {error}", REGISTER) from None
            if not self.placement.can_run and "failed to resolve cuDNN support" in str(error):
                raise SpecError(
                    "This version of XLA compiles cuDNN's attention only where there is a GPU.",
                    Suggestion("compile it there, or with JAX 0.10."),
                ) from None
            raise

    def serialize(self, executable: Executable) -> bytes:
        data = storage.serialize(executable.compiled, *self._types)
        if storage.is_whole(data, self.placement):
            return data
        # It came from JAX's persistent cache, which does not know it under another name.
        with compat.no_persistent_cache_writes():
            return storage.serialize(self._compile("polyshape_to_save"), *self._types)

    def deserialize(self, data: bytes) -> Executable:
        """Raises `storage.Unusable`."""
        with backend.precision(self._package.x64):
            return self._executable(storage.deserialize(data, self.placement, *self._types))

    def _executable(self, compiled: jax.stages.Compiled) -> Executable:
        variant, lanes = self.variant, self.capacities.get(str(self.program.layout.lanes), 1)
        workspace = variant.work.workspace.at(variant.largest(self.capacities)) * self.uses_kernels
        call = compat.dispatcher_of(compiled) if self.placement.can_run else compiled
        return Executable(call, compiled, workspace * lanes)
