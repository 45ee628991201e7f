"""`polyshape inspect`. It reads the manifest and checks checksums; no native code sees the file."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from polyshape.artifact.reading import Artifact
from polyshape.bucketing.policies import power_of_four
from polyshape.cli.options import Flags, command, flag, printable
from polyshape.inputs.signature import ArraySpec
from polyshape.ir.wording import shown
from polyshape.lowering.dims import Size
from polyshape.lowering.types import DType
from polyshape.runtime.explain import explain
from polyshape.serving import tensors


def _tensor(name: str, dtype: DType, shape: Sequence[Size]) -> dict[str, Any]:
    return {
        "name": name,
        "dtype": str(dtype),
        "shape": [d if isinstance(d, int) else str(d) for d in shape],
    }


def _input(name: str, spec: ArraySpec) -> dict[str, Any]:
    size = {"size": str(spec.size)} if isinstance(spec, tensors.SizeSpec) else {}
    return _tensor(name, spec.dtype, spec.shape) | size


def _method(artifact: Artifact, name: str) -> dict[str, Any]:
    b, part = artifact.packages[name], artifact.manifest.methods[name]
    report = explain(b)
    first = b.variants[0]
    targets = (listed for module in b.modules() for listed in module.custom_calls.values())
    entries = {array.entry for array in (*part.params, *part.constants)}
    return {
        "function": b.name,
        "platforms": b.platforms,
        "inputs": [_input(n, s) for n, s in tensors.inputs(b).items()],
        "outputs": [
            _tensor(n, s.dtype, [shown(d, first.variables) for d in s.shape])
            for n, s in tensors.outputs(first).items()
        ],
        "dims": {
            n: {
                "strategy": r.strategy,
                "reason": r.reason,
                "location": r.location,
                "min": r.dim.low,
                "max": r.dim.high if r.dim.bounded else None,
                "multiple_of": r.dim.multiple_of,
                "buckets": str(r.buckets),
                "with_kernels": str(power_of_four()) if n in b.coarse else None,
            }
            for n, r in report.dims.items()
        },
        "constraints": [*map(str, b.signature.constraints)],
        "variants": report.variants,
        "refused": report.refused,
        "mesh": b.partition and dict(b.partition.axes),
        "weight_bytes": sum(map(artifact.file.size, entries)),
        "custom_calls": sorted({target for listed in targets for target in listed}),
        "kernel_share": round(report.kernel_share, 3),
        "batched": any("batched" in v.programs for v in b.variants),
        "vjp": bool(part.backward),
        "executables": [{**g.machine, "count": len(g.listed)} for g in part.executables],
    }


def _text(value: object) -> str:
    if isinstance(value, dict) and "dtype" in value:
        if "size" in value:
            return f"{value['name']}: int({value['size']})"
        return f"{value['name']}: {value['dtype']}[{', '.join(map(str, value['shape']))}]"
    if isinstance(value, dict):
        return ", ".join(f"{key} {item}" for key, item in value.items() if item is not None)
    if isinstance(value, list | tuple):
        return "; ".join(filter(None, map(_text, value)))
    return "yes" if value is True else str(value or "")


@command("inspect", "FILE", flag("bool", "json", "Print JSON."))
def inspect_command(f: Flags, file: str) -> None:
    """Checks and describes an artifact. It runs nothing from the file."""
    artifact = Artifact(file)
    for entry in artifact.manifest.checksums:
        artifact.file.read(entry)
    version, producer = artifact.file.format, artifact.manifest.producer
    methods = {name: _method(artifact, name) for name in artifact.packages}
    if f.json:
        print(json.dumps({"format": version, "producer": producer, "methods": methods}, indent=2))
        return
    lines = [f"format {version}, written by {_text(producer)}"]
    for name, method in methods.items():
        rows = method | {f"dimension {n}": dim for n, dim in method.pop("dims").items()}
        lines.append(f"method {name}")
        lines += [f"  {key:17} {_text(v)}" for key, v in rows.items() if key != "dims" and _text(v)]
    print(*map(printable, lines), sep="\n")
