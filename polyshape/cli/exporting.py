"""`polyshape export`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from polyshape._export import export
from polyshape._model import Model
from polyshape._save import save
from polyshape.cli import files, options
from polyshape.cli.options import BUCKETS, Flags, command, flag
from polyshape.frontend.search import typical
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.axes import split_commas
from polyshape.inputs.dim import Dim
from polyshape.inputs.options import Options, check_names
from polyshape.lowering.dims import Size, evaluate, names, parse
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.lowering.types import DType

_SAVING = "precompile", "vjp", "out"
_EXAMPLE = Suggestion("give each argument as in --input 'ids=int32[batch, seq]' or 'k=int(g)'.")


def _input(text: str) -> tuple[str, DType, list[Size]]:
    """The name, the dtype and the shape. An int that is a size has `int` and `[size]` as those."""
    if found := re.fullmatch(r"\s*(\w+)\s*[=:]\s*int\s*\((.+)\)\s*", text):
        if not names(size := parse(found[2])):
            raise SpecError(f"A size needs a name, in the input {text!r}.", _EXAMPLE)
        return found[1], int, [size]
    found = re.fullmatch(r"\s*(\w+)\s*[=:]\s*(\w+)\s*\[(.*)\]\s*", text)
    if found is None:
        raise SpecError(f"Cannot read the input {text!r}.", _EXAMPLE)
    dtype = getattr(jnp, files.dtype_name(found[2]), None)
    if not isinstance(dtype, type(jnp.float32)):
        raise SpecError(f"{found[2]!r} is not a dtype, in the input {text!r}.", _EXAMPLE)
    if (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise SpecError(
            f"JAX would make the input {text!r} {narrow}.",
            Suggestion(f"write {narrow}, or set JAX_ENABLE_X64=1."),
        )
    shape = [parse(size) for size in split_commas(found[3]) if size]
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise SpecError(f"A dynamic size needs a name, in the input {text!r}.", _EXAMPLE)
    return found[1], dtype, shape


def _params(source: str | None) -> Any:
    if source is None:
        return None
    if os.path.exists(source) or ":" not in source:
        return files.read(source)
    found = options.target(source)
    is_function = callable(found) and jax.tree_util.all_leaves([found])
    return options.users_code(f"{source} failed", found) if is_function else found


def _export(fn: Callable[..., Any], f: Flags) -> Model:
    inputs = [*map(_input, f.input)]
    if len({name for name, _, _ in inputs}) < len(inputs):
        raise SpecError(f"An argument has more than one --input, in {f.input}.")
    used = sorted(names(*(size for _, _, shape in inputs for size in shape)))
    limits = {key: options.sizes_of(*f[key].value) for key in ("min", "max", "multiple_of")}
    for key, given in limits.items():
        check_names(f"--{key}", given, used)
    dims = {n: Dim(n, **{k: given[n] for k, given in limits.items() if n in given}) for n in used}  # type: ignore[arg-type]
    passed = options.given(f, "input", "params", "constraint", *limits, *_SAVING)
    read = Options.read(buckets=passed.get("buckets"), constraints=f.constraint)
    check_names("--constraint", (name for c in read.constraints for name in c.names), used)
    sizes = typical(read.policies(dims)[1], read.constraints)
    params = _params(f.params)
    examples: dict[str, Any] = {}
    axes: dict[str, Any] = {}
    for name, dtype, shape in inputs:
        examples[name] = jax.ShapeDtypeStruct([evaluate(size, sizes) for size in shape], dtype)
        axes[name] = {i: dims.get(str(d), str(d)) for i, d in enumerate(shape) if names(d)} or None
    for name in {name for given in limits.values() for name in given}:
        if not any(dims[name] in (entry or {}).values() for entry in axes.values()):
            raise SpecError(
                f"{name} has no axis of its own.", Suggestion("limit it with --constraint.")
            )
    for name, dtype, _ in inputs:
        if dtype is int:
            examples[name], axes[name] = examples[name].shape[0], axes[name][0]
    parameters = Parameters.of(fn, skip=params is not None)
    args: list[Any] = []
    while parameters.name(len(args)) in examples:
        args.append(examples.pop(parameters.name(len(args))))
    for name in examples:
        parameters.check_name(name, "--input")
    passed |= {"params": params, "constraints": f.constraint}
    return export(fn, *args, dynamic_axes=axes, **passed, **examples)


@command(
    "export",
    "MODULE:FUNCTION",
    flag("multi_string", "input", "An argument, as in 'ids=int32[batch, seq]' or 'k=int(g)'."),
    flag("string", "params", "The weights: MODULE:NAME, or a .safetensors or .npz file."),
    flag("multi_string", "min", "Least sizes, as in seq=2."),
    flag("multi_string", "max", "Greatest sizes, as in batch=8,seq=512."),
    flag("multi_string", "multiple_of", "Known multiples, as in seq=8."),
    flag("multi_string", "constraint", "A comparison that all sizes meet."),
    BUCKETS,
    flag("list", "platforms", "Where the model will run, as in cpu,cuda."),
    flag("bool", "strict", "Fail where a dimension would fall back."),
    flag("string", "trace", "'concrete' traces each size, with no symbolic one."),
    flag("bool", "strip_debug", "Leave out jax.debug callbacks."),
    flag("bool", "precompile", "Embed executables for machines like this one."),
    flag("bool", "vjp", "Store the backward program."),
    flag("string", "out", "The file to write. Default: FUNCTION.polyshape."),
)
def export_command(f: Flags, function: str) -> None:
    """Traces a function and saves it.

    Without --input, the name is a ps.Model, a dict of them, or a function that returns either.
    """
    tracing = list(options.given(f, *_SAVING))
    if tracing and not f.input:
        raise SpecError(
            f"--{tracing[0]} has no effect without --input.",
            _EXAMPLE,
            Suggestion(f"pass the option to ps.export in {function}."),
        )
    found = options.target(function)
    if f.input:
        found = _export(found, f)
    elif callable(found) and not isinstance(found, Model):
        if Parameters.of(found).positional:
            raise SpecError(f"{function} takes arguments.", _EXAMPLE)
        found = options.users_code(f"{function} failed", found)
    path = f.out or f"{function.rpartition(':')[2]}.polyshape"
    save(path, found, precompile=f.precompile, vjp=f.vjp)
    for model in found.values() if isinstance(found, Mapping) else [found]:
        print(model.explain())
    print(f"Saved {path}")
