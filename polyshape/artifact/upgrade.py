"""Turns the manifest of an older format into today's. Nothing else knows that there are any.

Formats 1 to 4 have one layout, to which each added some fields. What a file does not record is
filled in here, or marked as not known. Fields are taken out and moved, so that one that belongs
nowhere is left over, and is refused like any other.
"""

from __future__ import annotations

import hashlib
import math
from typing import Any, TypeAlias

import msgspec

from polyshape.artifact.container import Container
from polyshape.artifact.trees import StoredNode
from polyshape.lowering import cpu_executable, cpu_features

Json: TypeAlias = dict[str, Any]
_SINGLE_KINDS = ("exact", "batched", "growing", "stepping")
_ADDED_TO_VARIANTS = dict(intermediates=(), lookup=None, kernel_share=0.0, packed=(), checks=())
# Roughly what a module has for each op of its jaxpr.
_BYTES_PER_OP = 50


def upgrade(file: Container) -> object:
    """Its manifest. If that is malformed, this may raise any error of a wrong type or key."""
    if file.format < 5:
        for method in file.contents["methods"].values():
            for group in method["executables"]:
                _upgrade_executables(group, method["model"], file)
            for backward in method["backward"]:
                backward["part"] = [backward.pop("variant"), backward.pop("results"), False]
            for each in (method, *method["backward"]):
                _upgrade_model(each["model"], file)
    if file.format < 6:
        for method in file.contents["methods"].values():
            for each in (method, *method["backward"]):
                for variant in each["model"]["variants"]:
                    variant.update(sized=[], may_repeat=False, footprints=[])
                    variant.update(moved=[], has_narrow_sums=True)
                    variant["checks"] = [[*check, False] for check in variant["checks"]]
    return file.contents


def _upgrade_executables(group: Json, model: Json, file: Container) -> None:
    machine = group["machine"] = {"kernels": "off"} | group["machine"]
    group["listed"] = group.pop("list")
    # Up to format 3, a CPU was known by a digest of all its flags.
    flags = hashlib.sha256(" ".join(cpu_features.flags()).encode()).hexdigest()[:16]
    if machine["hardware"] == cpu_features.described(flags):
        machine["hardware"] = cpu_features.description()
    if not machine["platform"].startswith("cpu"):
        return
    # Those that cannot be run get a fact that no machine has, so that loading warns of them.
    programs = (p for v in model["variants"] for each in _programs(v).values() for p in each)
    saved = (file.read_bytes(e["entry"]).partition(b"\n")[2] for e in group["listed"])
    if any(p["rolled"] for p in programs) and not (model["mesh"] or model["donated"]):
        # What was compiled is one step of a stack of layers. The file has the whole program too.
        group.update(machine=machine | {"programs": "cut into steps"}, listed=[])
    elif any(map(cpu_executable.lacks_kernels, saved)):  # Taken from JAX's persistent cache.
        group.update(machine=machine | {"programs": "without their machine code"}, listed=[])


def _upgrade_model(model: Json, file: Container) -> None:
    paths = dict(enumerate(msgspec.convert(model["call"], StoredNode).read().array_paths()))
    model["parameters"] = {
        "positional": model.pop("positional_names"),
        "static": model.pop("static_names"),
        "accepted": None,
        "optional": model.pop("optional_names"),
        "empty_defaults": model.pop("empty_defaults", None),
        "size_defaults": model.pop("size_defaults", {}),
    }
    model["signature"] = {
        "arrays": list(zip(paths.values(), model.pop("arguments"), strict=True)),
        "dims": {name: dim | {"name": name} for name, dim in model.pop("dims").items()},
        "constraints": model.pop("constraints"),
        "integers": [paths[i] for i in model.pop("integers", [])],
    }
    model["positional"] = model.pop("positional_count")
    model["policies"] = model.pop("buckets")
    model["partition"] = model.pop("mesh")
    model["defaults"] = model.setdefault("coarse", []) + model.get("defaults", [])
    for variant in model["variants"]:
        _upgrade_variant(variant, len(variant["constants"]) + len(model["weights"]), file)


def _programs(variant: Json) -> dict[str, list[Json]]:
    """By kind. Each had a field, and that of the exact one could hold why there is none."""
    found = {kind: [variant[kind]] for kind in _SINGLE_KINDS if variant.get(kind) is not None}
    if isinstance(variant["exact"], str):
        del found["exact"]
    return {"padded": variant["padded"], **found} if variant["padded"] else found


def _upgrade_variant(variant: Json, weights: int, file: Container) -> None:
    programs = {k: [_program(p, weights) for p in each] for k, each in _programs(variant).items()}
    variant.update(programs=programs, why_no_exact="" if "exact" in programs else variant["exact"])
    for kind in ("padded", *_SINGLE_KINDS):
        variant.pop(kind, None)
    variant["reports"] = variant.pop("fallbacks")
    variant.update(_ADDED_TO_VARIANTS | variant, left_to_xla=())
    variant["packed"] = [(position, _form(*form)) for position, form in variant["packed"]]
    main, _ = (programs.get("padded") or programs["exact"])[0]
    variant["work"] = _work(main["layout"], file.size(main["data"]), variant["kernel_share"])


def _form(depth: int, columns: int, is_transposed: bool) -> list[Any]:
    stored = ([columns, depth], [1, 0]) if is_transposed else ([depth * columns], [0])
    return [depth, columns, *stored]


def _program(old: Json, weights: int) -> tuple[Json, Json]:
    """Its module, and what it grows. The first inputs are the `weights`."""
    del old["rolled"]
    inputs, grown = old.pop("inputs"), old.pop("grown")
    old["layout"] = {name: old.pop(name) for name in ("padded", "outputs", "lanes")}
    old["layout"].update(weights=inputs[:weights], arguments=inputs[weights:])
    old.update(data=old.pop("module"), dims_argument=old.pop("carrier"), unstable=[])
    return old, grown


def _work(layout: Json, module_bytes: int, kernel_share: float) -> Json:
    """An estimate: each weight, and each op, meets each row of the first argument once.

    Later arguments are left out, as a decoder's cache is not multiplied by the weights.
    """
    shapes = msgspec.convert([shape for _, shape, _ in layout["weights"]], list[list[int]])
    weights, ops = sum(map(math.prod, shapes)), module_bytes // _BYTES_PER_OP
    first = layout["arguments"][0][1] if layout["arguments"] else []
    rows = [size for size in first if isinstance(size, str)]
    in_kernels = round(weights * float(kernel_share))
    return {
        "in_kernels": [[[[], rows], in_kernels]],
        "products": [[[[], rows], weights - in_kernels]],
        "elements": [[[[], first], ops]],
        "workspace": [],
        "ops": ops,
    }
