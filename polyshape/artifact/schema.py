"""The manifest: each record's keys and types, and the data that it stands for.

msgspec checks a file against these declarations. `docs/artifact.md` says what the fields mean.
Each record's `of` makes it from the data, and its `read` gives the data back. A field that has
the same name in both, and needs no conversion, is copied without being mentioned.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias, TypeVar

from msgspec import UNSET, Struct, field

from polyshape.artifact.dtypes import read_dtype, write_dtype
from polyshape.bucketing import policies
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.digest import Digest
from polyshape.inputs.dim import Dim
from polyshape.inputs.fingerprint import is_plain
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.inputs.trees import UNKNOWN, Node, Saved, Tree
from polyshape.ir.module import Module
from polyshape.ir.package import Package, Partition, Vouched
from polyshape.ir.program import Layout, Program, Rolled
from polyshape.ir.sizes import Guard, Report, Variable
from polyshape.ir.variant import Refusal, Spec, Variant
from polyshape.lowering.dims import Size, parse, parse_condition

# Puts a module into the file and returns its entry's name; and the reverse.
Put: TypeAlias = Callable[[bytes], str]
Get: TypeAlias = Callable[[str], bytes]
SizeText: TypeAlias = int | str
Specs: TypeAlias = list[tuple[str, list[SizeText], bool]]
Guards: TypeAlias = list[tuple[str, str | None]]
_T = TypeVar("_T")


def _copy(source: Any, cls: type[_T], /, **converted: Any) -> _T:
    """A `cls` with the `converted` fields, and with those of the others that `source` has."""
    kind: Any = cls
    names = getattr(cls, "__struct_fields__", None) or [f.name for f in dataclasses.fields(kind)]
    same = {name: getattr(source, name) for name in names if hasattr(source, name)}
    return cls(**same | converted)


def _text(size: Size) -> SizeText:
    return size if isinstance(size, int) else str(size)


def _size(text: SizeText) -> Size:
    return text if isinstance(text, int) else parse(text)


def _write_specs(specs: Iterable[ArraySpec]) -> Specs:
    return [(write_dtype(s.dtype), [*map(_text, s.shape)], s.weak_type) for s in specs]


def _read_specs(specs: Specs) -> tuple[ArraySpec, ...]:
    return tuple(ArraySpec((*map(_size, shape),), read_dtype(d), weak) for d, shape, weak in specs)


def _write_guards(guards: Iterable[Guard]) -> Guards:
    return [(str(guard.condition), guard.location) for guard in guards]


def _read_guards(guards: Guards) -> list[Guard]:
    return [Guard(parse_condition(text), location) for text, location in guards]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


class _Record(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class TreeRecord(_Record):
    kind: Literal["array", "static", "none", "tuple", "list", "dict", "namedtuple", "object"]
    keys: list[Any] = []
    children: list[TreeRecord] = []
    name: str = field(default="", name="class")
    fingerprint: str | None = None
    value: Any = UNSET
    digest: Digest | None = None
    class_digest: Digest | None = None

    @staticmethod
    def of(node: Node) -> TreeRecord:
        has_value = node.kind in ("static", "object") and is_plain(node.value)
        return _copy(
            node,
            TreeRecord,
            keys=list(node.keys),
            children=[*map(TreeRecord.of, node.children)],
            value=node.value if has_value else UNSET,
            **node.record()._asdict(),
        )

    def read(self) -> Node:
        return _copy(
            self,
            Node,
            keys=_tuples(self.keys),
            children=tuple(child.read() for child in self.children),
            value=UNKNOWN if self.value is UNSET else _tuples(self.value),
            saved=Saved(self.fingerprint, self.digest, self.class_digest),
        )


class RolledRecord(_Record):
    step: ProgramRecord
    positions: list[list[int]]


class ProgramRecord(_Record):
    module: str
    platforms: tuple[str, ...]
    padded: tuple[str, ...]
    inputs: Specs
    outputs: Specs
    ranges: dict[str, tuple[int, int]]
    baked: dict[str, int]
    dims_argument: bool = field(name="carrier")
    kept: list[int] | None
    devices: int
    lanes: str | None
    grown: dict[str, SizeText]
    custom_calls: dict[str, list[str]]
    rolled: RolledRecord | None

    @staticmethod
    def of(program: Program, put: Put) -> ProgramRecord:
        layout, rolled = program.layout, None
        if program.rolled is not None:
            step = ProgramRecord.of(program.rolled.step, put)
            rolled = _copy(program.rolled, RolledRecord, step=step)
        return _copy(
            program.body,
            ProgramRecord,
            module=put(program.body.data),
            padded=layout.padded,
            inputs=_write_specs((*layout.weights, *layout.arguments)),
            outputs=_write_specs(layout.outputs),
            lanes=layout.lanes,
            grown={name: _text(amount) for name, amount in program.grown.items()},
            rolled=rolled,
        )

    def read(self, get: Get, weights: int) -> Program:
        """`weights`: how many of the inputs are."""
        inputs, outputs, rolled = _read_specs(self.inputs), _read_specs(self.outputs), None
        layout = Layout(self.padded, inputs[:weights], inputs[weights:], outputs, self.lanes)
        if self.rolled is not None:
            rolled = Rolled(self.rolled.step.read(get, 0), self.rolled.positions)
        module = _copy(self, Module, data=get(self.module), layout=layout)
        grown = {name: _size(amount) for name, amount in self.grown.items()}
        return Program(module, layout, self.baked, grown, rolled)


class VariantRecord(_Record):
    guards: Guards
    variables: dict[str, tuple[str, int, int, int, int]]
    result: TreeRecord
    outputs: Specs
    computed: dict[str, SizeText]
    deferred: Guards
    int32_sizes: list[SizeText]
    reports: dict[str, Report] = field(name="fallbacks")
    constants: list[int]
    padded: list[ProgramRecord]
    exact: ProgramRecord | str
    batched: ProgramRecord | None
    growing: ProgramRecord | None
    rows: str | None
    shardings: list[Spec | None]

    @staticmethod
    def of(v: Variant, put: Put) -> VariantRecord:
        return _copy(
            v,
            VariantRecord,
            guards=_write_guards(v.guards),
            variables={n: (x.dim, x.step, x.offset, x.low, x.high) for n, x in v.variables.items()},
            result=TreeRecord.of(v.result.root),
            outputs=_write_specs(v.outputs),
            computed={name: _text(limit) for name, limit in v.computed.items()},
            deferred=_write_guards(v.deferred),
            int32_sizes=[*map(_text, v.int32_sizes)],
            padded=[ProgramRecord.of(program, put) for program in v.padded],
            exact=ProgramRecord.of(v.exact, put) if v.exact else v.why_no_exact,
            batched=v.batched and ProgramRecord.of(v.batched, put),
            growing=v.growing and ProgramRecord.of(v.growing, put),
        )

    def read(self, get: Get, params: int) -> Variant:
        def program(record: ProgramRecord | str | None) -> Program | None:
            is_there = isinstance(record, ProgramRecord)
            return record.read(get, len(self.constants) + params) if is_there else None  # type: ignore[union-attr]

        return _copy(
            self,
            Variant,
            guards=_read_guards(self.guards),
            variables={name: Variable(*fields) for name, fields in self.variables.items()},
            result=Tree(self.result.read()),
            outputs=_read_specs(self.outputs),
            computed={name: _size(limit) for name, limit in self.computed.items()},
            deferred=_read_guards(self.deferred),
            int32_sizes=[*map(_size, self.int32_sizes)],
            padded=[*map(program, self.padded)],
            exact=program(self.exact),
            why_no_exact=self.exact if isinstance(self.exact, str) else "",
            batched=program(self.batched),
            growing=program(self.growing),
        )


class DimRecord(_Record):
    min: int
    max: int | None
    multiple_of: int
    sizes: list[int] | None


class MeshRecord(_Record):
    axes: dict[str, int]
    params: tuple[Spec, ...]
    arguments: tuple[Spec, ...]


class VouchedRecord(_Record):
    dims: list[str]
    fills: list[bool | int | float | None]
    crops: list[list[SizeText | None]]


class ModelRecord(_Record):
    name: str
    positional_names: tuple[str, ...]
    static_names: list[str]
    optional_names: tuple[str, ...]
    call: TreeRecord
    positional: int = field(name="positional_count")
    arguments: Specs
    weak_matters: list[bool]
    donated: list[int]
    dims: dict[str, DimRecord]
    constraints: list[str]
    pinned: dict[str, int]
    buckets: dict[str, tuple[str, list[int], str | None]]
    x64: bool
    mesh: MeshRecord | None
    params: TreeRecord | None
    weights: Specs
    variants: list[VariantRecord]
    refusals: list[tuple[Guards, str, str | None]]
    vouched: VouchedRecord
    empty_defaults: dict[str, str] | None = None

    @staticmethod
    def of(p: Package, put: Put) -> ModelRecord:
        crops = [[None if s is None else _text(s) for s in crop] for crop in p.vouched.crops]
        return _copy(
            p,
            ModelRecord,
            positional_names=p.parameters.positional,
            static_names=sorted(p.parameters.static),
            optional_names=p.parameters.optional,
            empty_defaults=p.parameters.empty_defaults,
            call=TreeRecord.of(p.call),
            arguments=_write_specs(p.signature.arrays.values()),
            dims={name: _copy(dim, DimRecord) for name, dim in p.signature.dims.items()},
            constraints=[*map(str, p.signature.constraints)],
            buckets={name: (b.kind, b.values, b.per) for name, b in p.policies.items()},
            mesh=p.partition and _copy(p.partition, MeshRecord),
            params=p.params and TreeRecord.of(p.params.root),
            weights=_write_specs(p.weights),
            variants=[VariantRecord.of(variant, put) for variant in p.variants],
            refusals=[(_write_guards(r.guards), r.reason, r.location) for r in p.refusals],
            vouched=_copy(p.vouched, VouchedRecord, crops=crops),
        )

    def read(self, get: Get) -> Package:
        call = self.call.read()
        crops = [[None if s is None else _size(s) for s in crop] for crop in self.vouched.crops]
        return _copy(
            self,
            Package,
            parameters=Parameters(
                self.positional_names,
                frozenset(self.static_names),
                optional=self.optional_names,
                empty_defaults=self.empty_defaults,
            ),
            call=call,
            signature=Signature(
                dict(zip(call.array_paths(), _read_specs(self.arguments), strict=True)),
                {name: _copy(dim, Dim, name=name) for name, dim in self.dims.items()},
                tuple(map(parse_condition, self.constraints)),
            ),
            policies={name: policies.restore(*self.buckets[name]) for name in self.dims},
            partition=self.mesh and _copy(self.mesh, Partition),
            params=self.params and Tree(self.params.read()),
            weights=_read_specs(self.weights),
            variants=[variant.read(get, len(self.weights)) for variant in self.variants],
            refusals=[Refusal(_read_guards(g), why, where) for g, why, where in self.refusals],
            vouched=_copy(self.vouched, Vouched, crops=crops),
        )


class ArrayRecord(_Record):
    entry: str
    dtype: str
    shape: tuple[int, ...]


class BackwardRecord(_Record):
    variant: int
    results: tuple[int, ...]
    model: ModelRecord
    constants: list[ArrayRecord]


class ExecutableRecord(_Record):
    program: str
    capacities: dict[str, int]
    entry: str


class MachineRecord(_Record):
    machine: dict[str, str]
    listed: list[ExecutableRecord] = field(name="list")


class MethodRecord(_Record):
    model: ModelRecord
    constants: list[ArrayRecord]
    params: list[ArrayRecord]
    backward: list[BackwardRecord]
    executables: list[MachineRecord]


class Manifest(_Record):
    producer: dict[str, str]
    methods: dict[str, MethodRecord]
    checksums: dict[str, str]
