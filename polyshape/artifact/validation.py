"""Checks a manifest: first that each value has its type, then that the parts fit together.

Checksums catch damage. This catches a file that was written wrongly, before native code sees it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from polyshape.artifact import manifest
from polyshape.bucketing.arrays import is_key
from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.trees import Node
from polyshape.lowering import backend, compat
from polyshape.lowering.dims import names
from polyshape.runtime.bundle import Bundle
from polyshape.runtime.explain import STRATEGIES
from polyshape.runtime.program import Program
from polyshape.runtime.rolled import STEP_NUMBER, Rolled
from polyshape.runtime.variant import Layout, Spec, Variant


class _Either(tuple[Any, ...]):
    pass


def _or(*options: Any) -> _Either:
    return _Either(options)


# A type; `[item]`, a list; `(a, b)`, a list of these; `{str: item}`, a map; other dicts, records.
_NONE = type(None)
_SIZE = _or(int, str)
_PLACE = _or(str, _NONE)
_SPECS = [(str, [_SIZE], bool)]
_GUARDS = [(str, _PLACE)]
_SHARDING = [[str]]
_ARRAYS = [{"entry": str, "dtype": str, "shape": [int]}]
_STEP = {
    "module": str,
    "platforms": [str],
    "padded": [str],
    "inputs": _SPECS,
    "outputs": _SPECS,
    "ranges": {str: (int, int)},
    "baked": {str: int},
    "carrier": bool,
    "kept": _or(_NONE, [int]),
    "devices": int,
    "lanes": _PLACE,
    "grown": {str: _SIZE},
    "custom_calls": {str: [str]},
    "rolled": _NONE,
}
_PROGRAM = {**_STEP, "rolled": _or(_NONE, {"step": _STEP, "positions": [[int]]})}
_VARIANT = {
    "guards": _GUARDS,
    "variables": {str: (str, int, int, int, int)},
    "result": dict,
    "outputs": _SPECS,
    "computed": {str: _SIZE},
    "deferred": _GUARDS,
    "int32_sizes": [_SIZE],
    "fallbacks": {str: (str, str, _PLACE)},
    "constants": [int],
    "padded": [_PROGRAM],
    "exact": _or(str, _PROGRAM),
    "batched": _or(_NONE, _PROGRAM),
    "growing": _or(_NONE, _PROGRAM),
    "rows": _PLACE,
    "shardings": [_or(_NONE, _SHARDING)],
}
_MODEL = {
    "name": str,
    "positional_names": [str],
    "static_names": [str],
    "optional_names": [str],
    "call": dict,
    "positional_count": int,
    "arguments": _SPECS,
    "weak_matters": [bool],
    "donated": [int],
    "dims": {str: dict},
    "constraints": [str],
    "pinned": {str: int},
    "buckets": {str: (str, [int], _PLACE)},
    "x64": bool,
    "mesh": _or(_NONE, {"axes": {str: int}, "params": [_SHARDING], "arguments": [_SHARDING]}),
    "params": _or(_NONE, dict),
    "weights": _SPECS,
    "variants": [_VARIANT],
    "refusals": [(_GUARDS, str, _PLACE)],
    "vouched": {
        "dims": [str],
        "fills": [_or(_NONE, bool, int, float)],
        "crops": [[_or(_NONE, int, str)]],
    },
}
_EXECUTABLE = {"program": str, "capacities": {str: int}, "entry": str}
_METHOD = {
    "model": _MODEL,
    "constants": _ARRAYS,
    "params": _ARRAYS,
    "backward": [{"variant": int, "results": [int], "model": _MODEL, "constants": _ARRAYS}],
    "executables": [{"machine": {str: str}, "list": [_EXECUTABLE]}],
}
_MANIFEST = {"producer": {str: str}, "methods": {str: _METHOD}, "checksums": {str: str}}


def check_types(value: Any, schema: Any = _MANIFEST, path: str = "manifest") -> None:
    if isinstance(schema, _Either):
        schema = next((option for option in schema if option is type(value)), schema[-1])
    kind = schema if isinstance(schema, type) else dict if isinstance(schema, dict) else list
    right: bool = type(value) is kind
    if not right or (isinstance(schema, tuple) and len(value) != len(schema)):
        raise TypeError(f"{path} is not the {kind.__name__} that it should be")
    if isinstance(schema, list | tuple):
        for i, item in enumerate(value):
            check_types(item, schema[i % len(schema)], f"{path}.{i}")
    elif isinstance(schema, dict):
        if str not in schema and value.keys() != schema.keys():
            raise KeyError(f"{path}.{min(value.keys() ^ schema.keys())}")
        for key, item in value.items():
            check_types(item, schema.get(str) or schema[key], f"{path}.{key}")


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"it is wrong about {what}")


def _names(specs: Iterable[ArraySpec]) -> frozenset[str]:
    return names(*(size for spec in specs for size in spec.shape))


def _kinds(specs: Iterable[ArraySpec], skip: int = 0) -> list[Any]:
    return [(spec.dtype, len(spec.shape) - skip) for spec in specs]


def _arrays(root: Node) -> int:
    return sum(node.kind == "array" for _, node in root.leaves())


def _stored(info: Any, size_of: Callable[[str], int]) -> ArraySpec:
    dtype, shape = manifest.read_dtype(info["dtype"]), tuple(info["shape"])
    width = 4 if is_key(dtype) else dtype.itemsize
    fits = min(shape, default=0) >= 0 and math.prod(shape) * width == size_of(info["entry"])
    _require(fits, f"the size of {info['entry']}")
    if is_key(dtype):
        words = compat.key_words(dtype)
        _require(shape[-len(words) :] == words, f"the keys in {info['entry']}")
        shape = shape[: -len(words)]
    return ArraySpec(shape, dtype)


def check_consistent(
    b: Bundle, params: Sequence[Any], constants: Sequence[Any], size_of: Callable[[str], int]
) -> None:
    dims, arguments = b.signature.dims.keys(), list(b.signature.arrays.values())
    weights, fixed = ([_stored(info, size_of) for info in part] for part in (params, constants))
    _require([str(s) for s in weights] == [str(s) for s in b.weights], "the weights")
    _require(len(weights) == (0 if b.params is None else _arrays(b.params.root)), "params")
    _require(b.call.kind == "dict" and all(isinstance(k, str) for k in b.call.keys), "the call")
    _require(len(b.weak_matters) == len(arguments), "weak types")
    _require(set(b.donated) <= set(range(len(arguments))), "donation")
    _require(len(b.vouched.fills) in (0, len(arguments)), "pad values")
    conditions = [*b.signature.constraints, *(g.condition for r in b.refusals for g in r.guards)]
    used = [*b.pinned, *b.vouched.dims, *(p.per for p in b.policies.values() if p.per)]
    used += [name for c in conditions for name in c.names]
    used += names(*(size for crop in b.vouched.crops for size in crop if size is not None))
    _require(_names(arguments) == dims and set(used) <= dims, "the dimensions")
    _require(b.variants, "the variants")
    if b.partition is not None:
        _require(all(size > 0 for size in b.partition.axes.values()), "the mesh")
        _check_shardings(b, b.partition.params, weights)
        _check_shardings(b, b.partition.arguments, arguments)
    for v in b.variants:
        _check_variant(b, v)
        _require(set(v.constants) <= set(range(len(fixed))), "the constants")
        for program in v.programs():
            _check_program(b, v, program, [*(fixed[i] for i in v.constants), *weights])


def _check_shardings(b: Bundle, specs: Sequence[Spec | None], arrays: Sequence[ArraySpec]) -> None:
    _require(b.partition is not None and len(specs) == len(arrays), "the shardings")
    for spec, array in zip(specs, arrays, strict=True):
        axes = [name for names in spec or () for name in names]
        known = b.partition is not None and set(axes) <= b.partition.axes.keys()
        _require(
            known and len(set(axes)) == len(axes) and len(spec or ()) <= len(array.shape),
            "a sharding",
        )


def _check_variant(b: Bundle, v: Variant) -> None:
    dims, known = b.signature.dims.keys(), v.variables.keys() | v.computed.keys()
    _require(
        all(x.dim in dims and x.step > 0 and 0 < x.low <= x.high for x in v.variables.values()),
        "the variables",
    )
    _require(all(g.condition.names <= dims for g in v.guards), "the guards")
    _require(all(g.condition.names <= dims | v.computed.keys() for g in v.deferred), "the guards")
    _require(_names(v.outputs) | names(*v.computed.values(), *v.int32_sizes) <= known, "the sizes")
    _require(_arrays(v.result.root) == len(v.outputs), "the results")
    ranks = [len(spec.shape) for spec in v.outputs]
    _require(not b.vouched.crops or [*map(len, b.vouched.crops)] == ranks, "the crops")
    _require(all(n in dims and r.strategy in STRATEGIES for n, r in v.reports.items()), "fallbacks")
    _require(v.padded or isinstance(v.exact, Program), "the programs")
    _require(v.rows is None or v.rows in v.variables, "the rows")
    _require(v.batched is None or v.batched.baked.keys() <= {v.rows}, "the rows")
    if v.shardings:
        _check_shardings(b, v.shardings, v.outputs)


def _check_program(b: Bundle, v: Variant, p: Program, shared: Sequence[ArraySpec]) -> None:
    layout, lanes = p.layout, int(p is v.batched)
    _require(p.platforms == b.platforms and set(p.platforms) <= set(backend.PLATFORMS), "platforms")
    _require(p.platforms and (layout.lanes is not None) == lanes, "the programs")
    known = v.variables.keys() | {layout.lanes} - {None}
    _require(p.ranges.keys() | p.baked.keys() == known, "a program's variables")
    _require(
        {*layout.padded, *p.grown, *names(*p.grown.values())} <= v.variables.keys(),
        "a program's variables",
    )
    _require(_names([*layout.inputs, *layout.outputs]) <= known, "a program's sizes")
    inputs = _kinds(layout.inputs[: len(shared)]) + _kinds(layout.inputs[len(shared) :], lanes)
    _require(inputs == _kinds([*shared, *b.signature.arrays.values()]), "a program's inputs")
    outputs = _kinds(layout.outputs, lanes)
    _require(
        all(a.shape == b.shape for a, b in zip(layout.inputs, shared, strict=False)), "the weights"
    )
    _require(outputs[: len(v.outputs)] == _kinds(v.outputs), "a program's outputs")
    _require(len(outputs) == len(v.outputs) + len(v.computed), "a program's outputs")
    _require(set(p.kept or ()) <= set(range(len(layout.arguments))), "a program's inputs")
    count = math.prod(b.partition.axes.values()) if b.partition else 1
    _require(p.devices in (1, count), "the devices")
    if p.rolled is not None:
        _check_rolled(p, p.rolled)


def _check_rolled(p: Program, rolled: Rolled) -> None:
    step, arguments = rolled.step, dict(enumerate(p.layout.arguments))
    carried = step.layout.outputs[: len(step.layout.outputs) - len(p.layout.outputs)]
    expected = dataclasses.replace(p, platforms=("cpu",), kept=None, devices=1)
    for field in ("platforms", "ranges", "baked", "carrier", "kept", "devices"):
        _require(getattr(step, field) == getattr(expected, field), f"a step's {field}")
    _require(_names(carried) <= p.ranges.keys() and rolled.positions, "the steps")
    for row in rolled.positions:
        inputs = [STEP_NUMBER, *(arguments[i] for i in row), *carried]
        _require(step.layout == Layout((), inputs, [*carried, *p.layout.outputs]), "the steps")
