"""The manifest: each record's keys and types, and the data that it stands for.

msgspec checks a file against these declarations. `docs/artifact.md` says what the fields mean.
Each record's `of` makes it from the data, and its `read` gives the data back. A field that has
the same name in both, and needs no conversion, is copied without being mentioned.
"""

from __future__ import annotations

from msgspec import field

from polyshape.artifact.lookups import LookupRecord
from polyshape.artifact.records import (
    Get,
    Guards,
    Put,
    Record,
    SizeText,
    Specs,
    TreeRecord,
    converted,
    read_guards,
    read_size,
    read_specs,
    write_guards,
    write_size,
    write_specs,
)
from polyshape.bucketing import policies
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.dim import Dim
from polyshape.inputs.signature import Signature
from polyshape.inputs.trees import Tree
from polyshape.ir.checks import Check
from polyshape.ir.layout import Layout
from polyshape.ir.module import Module
from polyshape.ir.package import Package, Partition, Vouched
from polyshape.ir.program import Kind, Program
from polyshape.ir.sizes import Report, Variable
from polyshape.ir.variant import Refusal, Spec, Variant
from polyshape.kernels.grouping.work import Tally, Work
from polyshape.kernels.packing import Form
from polyshape.lowering.dims import parse_condition


class RolledRecord(Record):
    step: ProgramRecord
    positions: list[list[int]]


class ProgramRecord(Record):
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
        layout = program.layout
        return converted(
            program.module,
            ProgramRecord,
            module=put("modules", program.module.data),
            padded=layout.padded,
            inputs=write_specs((*layout.weights, *layout.arguments)),
            outputs=write_specs(layout.outputs),
            lanes=layout.lanes,
            grown={name: write_size(amount) for name, amount in program.grown.items()},
            rolled=None,
        )

    def read(self, get: Get, weights: int) -> Program:
        """`weights`: how many of the inputs are."""
        inputs, outputs = read_specs(self.inputs), read_specs(self.outputs)
        layout = Layout(self.padded, inputs[:weights], inputs[weights:], outputs, self.lanes)
        module = converted(self, Module, data=get(self.module), layout=layout)
        grown = {name: read_size(amount) for name, amount in self.grown.items()}
        return Program(module, layout, self.baked, grown)


class WorkRecord(Record):
    """Each term is a count, the lengths of the loops around an op, and its own sizes."""

    in_kernels: list[tuple[int, list[SizeText], list[SizeText]]]
    products: list[tuple[int, list[SizeText], list[SizeText]]]
    elements: list[tuple[int, list[SizeText], list[SizeText]]]
    ops: int

    @staticmethod
    def of(work: Work) -> WorkRecord:
        tallies = [
            [(n, [*map(write_size, a)], [*map(write_size, b)]) for (a, b), n in tally.items()]
            for tally in (work.in_kernels, work.products, work.elements)
        ]
        return WorkRecord(tallies[0], tallies[1], tallies[2], work.ops)

    def read(self) -> Work:
        tallies = [
            Tally({((*map(read_size, a),), (*map(read_size, b),)): n for n, a, b in terms})
            for terms in (self.in_kernels, self.products, self.elements)
        ]
        return Work(tallies[0], tallies[1], tallies[2], self.ops)


class VariantRecord(Record):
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
    intermediates: list[SizeText] = []
    lookup: LookupRecord | None = None
    kernel_share: float = 0.0
    packed: list[tuple[int, Form]] = []
    checks: tuple[Check, ...] = ()
    stepping: ProgramRecord | None = None
    work: WorkRecord | None = None

    @staticmethod
    def of(v: Variant, put: Put) -> VariantRecord:
        def one(kind: Kind) -> ProgramRecord | None:
            program = v.program(kind)
            return None if program is None else ProgramRecord.of(program, put)

        return converted(
            v,
            VariantRecord,
            guards=write_guards(v.guards),
            variables={n: (x.dim, x.step, x.offset, x.low, x.high) for n, x in v.variables.items()},
            result=TreeRecord.of(v.result.root),
            outputs=write_specs(v.outputs),
            computed={name: write_size(limit) for name, limit in v.computed.items()},
            deferred=write_guards(v.deferred),
            int32_sizes=[*map(write_size, v.int32_sizes)],
            intermediates=[*map(write_size, v.intermediates)],
            lookup=v.lookup and LookupRecord.of(v.lookup, put),
            packed=list(v.packed.items()),
            padded=[ProgramRecord.of(program, put) for program in v.programs.get("padded", ())],
            exact=one("exact") or v.why_no_exact,
            batched=one("batched"),
            growing=one("growing"),
            stepping=one("stepping"),
            work=WorkRecord.of(v.work),
        )

    def read(self, get: Get, params: int) -> Variant:
        kinds = {
            "exact": self.exact,
            "batched": self.batched,
            "growing": self.growing,
            "stepping": self.stepping,
        }
        listed = {"padded": self.padded} | {
            k: [p] for k, p in kinds.items() if isinstance(p, ProgramRecord)
        }
        count = len(self.constants) + params
        return converted(
            self,
            Variant,
            guards=read_guards(self.guards),
            variables={name: Variable(*fields) for name, fields in self.variables.items()},
            result=Tree(self.result.read()),
            outputs=read_specs(self.outputs),
            computed={name: read_size(limit) for name, limit in self.computed.items()},
            deferred=read_guards(self.deferred),
            int32_sizes=[*map(read_size, self.int32_sizes)],
            intermediates=[*map(read_size, self.intermediates)],
            lookup=self.lookup and self.lookup.read(get),
            packed=dict(self.packed),
            programs={k: [p.read(get, count) for p in each] for k, each in listed.items() if each},
            why_no_exact=self.exact if isinstance(self.exact, str) else "",
            work=self.work.read() if self.work else Work(),
        )


class DimRecord(Record):
    min: int
    max: int | None
    multiple_of: int
    sizes: list[int] | None


class MeshRecord(Record):
    axes: dict[str, int]
    params: tuple[Spec, ...]
    arguments: tuple[Spec, ...]


class VouchedRecord(Record):
    dims: list[str]
    fills: list[bool | int | float | None]
    crops: list[list[SizeText | None]]


class ModelRecord(Record):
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
    coarse: list[str] = []
    defaults: list[str] = []
    integers: list[int] = []
    size_defaults: dict[str, int] = {}

    @staticmethod
    def of(p: Package, put: Put) -> ModelRecord:
        crops = [[None if s is None else write_size(s) for s in crop] for crop in p.vouched.crops]
        return converted(
            p,
            ModelRecord,
            positional_names=p.parameters.positional,
            static_names=sorted(p.parameters.static),
            optional_names=p.parameters.optional,
            empty_defaults=p.parameters.empty_defaults,
            size_defaults=p.parameters.size_defaults,
            integers=list(p.signature.integer_positions.values()),
            call=TreeRecord.of(p.call),
            arguments=write_specs(p.signature.arrays.values()),
            dims={name: converted(dim, DimRecord) for name, dim in p.signature.dims.items()},
            constraints=[*map(str, p.signature.constraints)],
            buckets={n: (b.kind, b.values, b.per) for n, b in p.policies.items()},
            coarse=sorted(p.coarse),
            defaults=sorted(p.defaults),
            mesh=p.partition and converted(p.partition, MeshRecord),
            params=p.params and TreeRecord.of(p.params.root),
            weights=write_specs(p.weights),
            variants=[VariantRecord.of(variant, put) for variant in p.variants],
            refusals=[(write_guards(r.guards), r.reason, r.location) for r in p.refusals],
            vouched=converted(p.vouched, VouchedRecord, crops=crops),
        )

    def read(self, get: Get) -> Package:
        call = self.call.read()
        paths = dict(enumerate(call.array_paths()))
        chosen = {name: policies.restore(*self.buckets[name]) for name in self.dims}
        crops = [[None if s is None else read_size(s) for s in crop] for crop in self.vouched.crops]
        return converted(
            self,
            Package,
            parameters=Parameters(
                self.positional_names,
                frozenset(self.static_names),
                optional=self.optional_names,
                empty_defaults=self.empty_defaults,
                size_defaults=self.size_defaults,
            ),
            call=call,
            signature=Signature(
                dict(zip(paths.values(), read_specs(self.arguments), strict=True)),
                {name: converted(dim, Dim, name=name) for name, dim in self.dims.items()},
                tuple(map(parse_condition, self.constraints)),
                frozenset(paths[i] for i in self.integers),
            ),
            policies=chosen,
            coarse=frozenset(self.coarse),
            defaults=frozenset([*self.coarse, *self.defaults]),
            partition=self.mesh and converted(self.mesh, Partition),
            params=self.params and Tree(self.params.read()),
            weights=read_specs(self.weights),
            variants=[variant.read(get, len(self.weights)) for variant in self.variants],
            refusals=[Refusal(read_guards(g), why, where) for g, why, where in self.refusals],
            vouched=converted(self.vouched, Vouched, crops=crops),
        )


class ArrayRecord(Record):
    entry: str
    dtype: str
    shape: tuple[int, ...]


class BackwardRecord(Record):
    variant: int
    results: tuple[int, ...]
    model: ModelRecord
    constants: list[ArrayRecord]
    selective: bool = False


class ExecutableRecord(Record):
    program: str
    capacities: dict[str, int]
    entry: str


class MachineRecord(Record):
    machine: dict[str, str]
    listed: list[ExecutableRecord] = field(name="list")


class MethodRecord(Record):
    model: ModelRecord
    constants: list[ArrayRecord]
    params: list[ArrayRecord]
    backward: list[BackwardRecord]
    executables: list[MachineRecord]


class Manifest(Record):
    producer: dict[str, str]
    methods: dict[str, MethodRecord]
    checksums: dict[str, str]
