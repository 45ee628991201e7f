"""Format 1 of the manifest: a bundle as JSON, and back. `docs/artifact.md` describes it.

The keys are spelled out here, so that renaming a field in the code cannot change the format.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from polyshape.bucketing import policies
from polyshape.bucketing.arrays import is_key
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.dim import Dim
from polyshape.inputs.fingerprint import is_plain
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.inputs.trees import UNKNOWN, Node, Tree
from polyshape.lowering import compat
from polyshape.lowering.dims import Size, parse, parse_condition
from polyshape.runtime.bundle import Bundle, Partition, Vouched
from polyshape.runtime.program import Program
from polyshape.runtime.rolled import Rolled
from polyshape.runtime.variant import Layout, Refusal, Variant
from polyshape.tracing.region import Guard, Variable
from polyshape.tracing.trace import Report

Json = Any
_KINDS = ("array", "static", "none", "tuple", "list", "dict", "namedtuple", "object")


def write_dtype(dtype: Any) -> str:
    if dtype == jax.dtypes.float0:
        return "float0"
    return f"key:{compat.generator_name(dtype)}" if is_key(dtype) else str(dtype.name)


@functools.cache
def read_dtype(name: str) -> Any:
    if name.startswith("key:"):
        return jax.eval_shape(lambda: jax.random.key(0, impl=name[4:])).dtype
    if name == "float0":
        return jax.dtypes.float0
    dtype = jnp.dtype(name)
    if not jnp.issubdtype(dtype, jnp.number) and dtype != jnp.bool_:
        raise ValueError(f"{name!r} is not a dtype of JAX")
    return dtype


def _write_size(size: Size | None) -> Json:
    return size if size is None or isinstance(size, int) else str(size)


def _read_size(size: Json) -> Size:
    return size if isinstance(size, int) else parse(size)


def _write_specs(specs: Sequence[ArraySpec]) -> Json:
    return [[write_dtype(s.dtype), [*map(_write_size, s.shape)], s.weak_type] for s in specs]


def _read_specs(specs: Json) -> list[ArraySpec]:
    return [ArraySpec((*map(_read_size, shape),), read_dtype(d), weak) for d, shape, weak in specs]


def _write_guards(guards: Sequence[Guard]) -> Json:
    return [[str(guard.condition), guard.location] for guard in guards]


def _read_guards(guards: Json) -> list[Guard]:
    return [Guard(parse_condition(text), location) for text, location in guards]


def _tuples(value: Json) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _write_node(node: Node) -> Json:
    out: Json = {"kind": node.kind}
    if node.children:
        out |= {"keys": node.keys, "children": [*map(_write_node, node.children)]}
    if node.name:
        out["class"] = node.name
    if node.kind in ("static", "object"):
        out["fingerprint"] = node.fingerprint
        if is_plain(node.value):
            out["value"] = node.value
    return out


def _read_node(node: Json) -> Node:
    if node["kind"] not in _KINDS:
        raise ValueError(f"unknown kind of tree node {node['kind']!r}")
    return Node(
        node["kind"],
        _tuples(node.get("keys", [])),
        tuple(map(_read_node, node.get("children", []))),
        node.get("class", ""),
        _tuples(node.get("value", UNKNOWN)),
        saved_fingerprint=node.get("fingerprint"),
    )


def _write_program(program: Program, store: Callable[[bytes], str]) -> Json:
    return {
        "module": store(program.module),
        "platforms": program.platforms,
        "padded": program.layout.padded,
        "inputs": _write_specs(program.layout.inputs),
        "outputs": _write_specs(program.layout.outputs),
        "ranges": dict(program.ranges),
        "baked": dict(program.baked),
        "carrier": program.carrier,
        "kept": program.kept,
        "devices": program.devices,
        "lanes": program.layout.lanes,
        "grown": {name: _write_size(amount) for name, amount in program.grown.items()},
        "custom_calls": program.kernels,
        "rolled": program.rolled
        and {
            "step": _write_program(program.rolled.step, store),
            "positions": program.rolled.positions,
        },
    }


def _read_program(p: Json, fetch: Callable[[str], bytes]) -> Program:
    return Program(
        fetch(p["module"]),
        tuple(p["platforms"]),
        Layout(tuple(p["padded"]), _read_specs(p["inputs"]), _read_specs(p["outputs"]), p["lanes"]),
        {name: (low, high) for name, (low, high) in p["ranges"].items()},
        p["baked"],
        p["carrier"],
        p["kept"],
        p["devices"],
        {name: _read_size(amount) for name, amount in p["grown"].items()},
        p["custom_calls"],
        p["rolled"] and Rolled(_read_program(p["rolled"]["step"], fetch), p["rolled"]["positions"]),
    )


def _write_variant(v: Variant, store: Callable[[bytes], str]) -> Json:
    return {
        "guards": _write_guards(v.guards),
        "variables": {n: [x.dim, x.step, x.offset, x.low, x.high] for n, x in v.variables.items()},
        "result": _write_node(v.result.root),
        "outputs": _write_specs(v.outputs),
        "computed": {name: _write_size(limit) for name, limit in v.computed.items()},
        "deferred": _write_guards(v.deferred),
        "int32_sizes": [*map(_write_size, v.int32_sizes)],
        "fallbacks": {n: [r.strategy, r.reason, r.location] for n, r in v.reports.items()},
        "constants": v.constants,
        "padded": [_write_program(program, store) for program in v.padded],
        "exact": v.exact if isinstance(v.exact, str) else _write_program(v.exact, store),
        "batched": v.batched and _write_program(v.batched, store),
        "growing": v.growing and _write_program(v.growing, store),
        "rows": v.rows,
        "shardings": v.shardings,
    }


def _read_variant(v: Json, fetch: Callable[[str], bytes]) -> Variant:
    return Variant(
        guards=_read_guards(v["guards"]),
        variables={name: Variable(*fields) for name, fields in v["variables"].items()},
        result=Tree(_read_node(v["result"])),
        outputs=_read_specs(v["outputs"]),
        computed={name: _read_size(limit) for name, limit in v["computed"].items()},
        deferred=_read_guards(v["deferred"]),
        int32_sizes=[*map(_read_size, v["int32_sizes"])],
        reports={name: Report(*fields) for name, fields in v["fallbacks"].items()},
        constants=v["constants"],
        padded=[_read_program(program, fetch) for program in v["padded"]],
        exact=v["exact"] if isinstance(v["exact"], str) else _read_program(v["exact"], fetch),
        batched=v["batched"] and _read_program(v["batched"], fetch),
        growing=v["growing"] and _read_program(v["growing"], fetch),
        rows=v["rows"],
        shardings=_tuples(v["shardings"]),
    )


def write(b: Bundle, store: Callable[[bytes], str]) -> Json:
    """`store` puts a module into the file, and returns the name of its entry."""
    return {
        "name": b.name,
        "positional_names": b.parameters.positional,
        "static_names": sorted(b.parameters.static),
        "optional_names": b.optional,
        "call": _write_node(b.call),
        "positional_count": b.positional,
        "arguments": _write_specs(list(b.signature.arrays.values())),
        "weak_matters": b.weak_matters,
        "donated": b.donated,
        "dims": {
            name: {"min": d.min, "max": d.max, "multiple_of": d.multiple_of, "sizes": d.sizes}
            for name, d in b.signature.dims.items()
        },
        "constraints": [*map(str, b.signature.constraints)],
        "pinned": dict(b.pinned),
        "buckets": {name: [p.kind, p.values, p.per] for name, p in b.policies.items()},
        "x64": b.x64,
        "mesh": b.partition
        and {
            "axes": dict(b.partition.axes),
            "params": b.partition.params,
            "arguments": b.partition.arguments,
        },
        "params": None if b.params is None else _write_node(b.params.root),
        "weights": _write_specs(b.weights),
        "variants": [_write_variant(variant, store) for variant in b.variants],
        "refusals": [[_write_guards(r.guards), r.reason, r.location] for r in b.refusals],
        "vouched": {
            "dims": b.vouched.dims,
            "fills": b.vouched.fills,
            "crops": [[*map(_write_size, crop)] for crop in b.vouched.crops],
        },
    }


def read(m: Json, fetch: Callable[[str], bytes]) -> Bundle:
    call, mesh = _read_node(m["call"]), m["mesh"]
    paths = [path for path, node in call.leaves() if node.kind == "array"]
    crops = [[None if s is None else _read_size(s) for s in crop] for crop in m["vouched"]["crops"]]
    return Bundle(
        name=m["name"],
        parameters=Parameters(tuple(m["positional_names"]), frozenset(m["static_names"])),
        call=call,
        positional=m["positional_count"],
        signature=Signature(
            dict(zip(paths, _read_specs(m["arguments"]), strict=True)),
            {name: Dim(name, **limits) for name, limits in m["dims"].items()},
            tuple(map(parse_condition, m["constraints"])),
        ),
        policies={name: policies.restore(*m["buckets"][name]) for name in m["dims"]},
        variants=[_read_variant(variant, fetch) for variant in m["variants"]],
        x64=m["x64"],
        weak_matters=m["weak_matters"],
        refusals=[Refusal(_read_guards(guards), *rest) for guards, *rest in m["refusals"]],
        optional=m["optional_names"],
        donated=m["donated"],
        params=None if m["params"] is None else Tree(_read_node(m["params"])),
        weights=_read_specs(m["weights"]),
        vouched=Vouched(m["vouched"]["dims"], m["vouched"]["fills"], crops),
        pinned=m["pinned"],
        partition=mesh
        and Partition(mesh["axes"], _tuples(mesh["params"]), _tuples(mesh["arguments"])),
    )
