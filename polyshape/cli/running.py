"""The commands that open an artifact and use it."""

from __future__ import annotations

import itertools
import os
import re

from polyshape._compare import compare
from polyshape._load import load
from polyshape._model import Model, Specialized, method_of
from polyshape._save import save
from polyshape.artifact.reading import Artifact
from polyshape.cli import files, options
from polyshape.cli.options import BUCKETS, MAX_BATCH, METHOD, PADDED, Flags, command, flag
from polyshape.lowering import backend
from polyshape.lowering.errors import Error, SpecError, Suggestion
from polyshape.runtime.batching.mapping import caught
from polyshape.serving import tensors
from polyshape.serving.loading import load_methods

_DEVICE = flag("string", "device", "A platform, such as cpu or cuda.")
_SIZES = "Sizes, as in batch=3,seq=17."


def _load(f: Flags, file: str) -> Model:
    return load(file, method=f.method, device=f.device, promote=False)


@command(
    "refine",
    "FILE [NAME=SIZE ...]",
    flag("list", "sizes", _SIZES),
    flag("string", "platform", "One of those exported for."),
    flag("string", "out", "The file to write. Default: standard output."),
    METHOD,
)
def refine_command(f: Flags, file: str, *sizes: str) -> None:
    """Prints static StableHLO for the given sizes."""
    method = method_of(load(file, method=f.method))
    chosen = options.sizes_of(*f.sizes, *sizes)
    exact = Specialized(method, method.package.read_sizes(chosen, complete=True))
    files.write(f.out, exact.stablehlo(f.platform).encode())


@command(
    "run",
    "FILE [[NAME=]INPUT ...]",
    flag("multi_string", "input", "One more input."),
    flag("string", "out", "A .npy, .npz or .json file. Default: JSON on standard output."),
    METHOD,
    _DEVICE,
)
def run_command(f: Flags, file: str, *inputs: str) -> None:
    """Runs a model on .npy, .npz or JSON input."""
    files.check_output(f.out)
    method = method_of(_load(f, file))
    specs = tensors.inputs(method.package)
    with backend.precision(method.package.x64):
        arrays = tensors.arguments(specs, files.read_inputs(specs, [*inputs, *f.input]))
        usage = method.runner.find(arrays)
        outputs = method.runner.run(usage, method.weights, arrays)
    files.write_outputs(tensors.results(usage.decided(outputs).variant, outputs), f.out)


def _some_sizes(model: Model) -> list[dict[str, int]]:
    dims = method_of(model).package.signature.dims
    choices = [
        list(d.sizes or range(d.low, d.high + 1, d.multiple_of)[:17])[2::7] or [d.high]
        for d in dims.values()
    ]
    points = (
        dict(zip(dims, p, strict=True)) for p in itertools.islice(itertools.product(*choices), 999)
    )
    valid = [
        p for p in points if not isinstance(caught(lambda p: model.output_shapes(**p), p), Error)
    ]
    return valid[:: max(len(valid) // 3, 1)]


@command(
    "compare",
    "FILE MODULE:FUNCTION",
    flag("multi_string", "sizes", f"{_SIZES} Default: a few small ones."),
    flag("float", "tolerance", "For floats, relative to each element."),
    METHOD,
    _DEVICE,
)
def compare_command(f: Flags, file: str, function: str) -> int:
    """Checks a model against jax.jit of its function. It exits with 1 if they differ."""
    model, fn = _load(f, file), options.target(function)
    sizes = [*map(options.sizes_of, f.sizes)] or _some_sizes(model)
    report = options.users_code(
        f"{function} failed", lambda: compare(model, fn, sizes, tolerance=f.tolerance)
    )
    print(report)
    return 0 if report.ok else 1


@command(
    "precompile",
    "FILE",
    flag("string", "out", "The file to write. Default: FILE itself."),
    MAX_BATCH,
    PADDED,
    BUCKETS,
    _DEVICE,
)
def precompile_command(f: Flags, file: str) -> None:
    """Embeds executables for this machine, for every method."""
    passed = options.given(f, "out", "max_batch", "padded")
    models = load_methods(file, Artifact(file).packages, promote=False, **passed)
    save(f.out or file, models, precompile=True, max_batch=f.max_batch, padded=f.padded)
    print(f"Saved {f.out or file}")


@command(
    "serve",
    "FILE",
    flag("string", "host", "The address to listen on.", "127.0.0.1"),
    flag("integer", "port", "The port. 0 takes any that is free.", 8000),
    flag("string", "tokenizer", "A tokenizer.json, to serve completions and chat."),
    flag("string", "name", "The model's name. Default: the file's stem."),
    flag("string", "api_key", "A key that clients must send. Default: $POLYSHAPE_API_KEY."),
    flag("string", "draft", "'lookup', or a smaller step's file, for speculative decoding."),
    flag("integer", "prefix_cache_bytes", "For the states of past prompts. Default: 256 MiB."),
    flag("float", "drain_seconds", "How long requests may go on after SIGTERM. Default: 30."),
    flag("multi_string", "stop_tokens", "A token's id or name that ends completions."),
    flag("integer", "max_batch", "The most to run together. Default: 32, or 16 completions."),
    flag("integer", "max_queue", "The most requests that may wait. Default: 256."),
    flag("integer", "max_body_bytes", "The limit on a request's body. Default: 64 MiB."),
    flag("integer", "max_size", "The limit on a dimension. Default: 65536 if it has no max."),
    flag("integer", "max_rows", "The same for a dimension of independent rows."),
    flag("integer", "max_result_bytes", "Default: 256 MiB if a dimension has no max."),
    flag("float", "timeout", "A request's deadline in seconds, or inf. Default: 60."),
    flag("string", "non_finite", "'string' quotes NaN and Infinity in JSON, for kserve."),
    flag("integer", "memory_budget", "Refuse buckets that need more bytes than this."),
    flag("string", "on_miss", "'error' refuses a request that would need a compile."),
    flag("bool", "promote", "Move to tighter executables as padding adds up."),
    flag("bool", "kernels", "Use the CPU kernels. --nokernels runs plain XLA."),
    flag("string", "cache_dir", "A folder in which processes share executables."),
    flag("integer", "max_cache_bytes", "The most that it holds."),
    BUCKETS,
    METHOD,
    _DEVICE,
)
def serve_command(f: Flags, file: str) -> None:
    """Serves a model over HTTP, by the Open Inference Protocol and by OpenAI's APIs."""
    process = options.needing("serve", "polyshape.serving.process")
    if not f.host:
        raise SpecError("--host is empty.", Suggestion("for every interface, pass 0.0.0.0."))
    given = options.given(f, "host", "port")
    if f.stop_tokens:
        words = filter(None, f.stop_tokens)
        given["stop_tokens"] = [int(w) if re.fullmatch("[0-9]{1,12}", w) else w for w in words]
    given.setdefault("api_key", os.environ.get("POLYSHAPE_API_KEY"))
    process.run(process.Server(file, **given), f.host, f.port)
