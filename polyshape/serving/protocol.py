"""The messages of the Open Inference Protocol v2, with the binary tensor extension."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import jax.numpy as jnp
import msgspec
import numpy as np
from msgspec import Meta

from polyshape.bucketing.arrays import is_key
from polyshape.inputs import fields
from polyshape.inputs.signature import ArraySpec
from polyshape.ir.package import Package
from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.errors import ShapeError, SpecError, Suggestion
from polyshape.lowering.types import Array, DType
from polyshape.serving import bodies, tensors
from polyshape.serving.limits import NonFinite

HEADER_LENGTH = "Inference-Header-Content-Length"
MAX_RANK = 32
DATATYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(jnp.bfloat16),
}
_RUN = 2**14
# With more bytes of JSON than this, reading the numbers takes long enough to check shapes first.
_LONG_JSON = 2**16
_NAMES = {dtype: name for name, dtype in DATATYPES.items()}
_Json = dict[str, object]
_Object = Annotated[_Json, Meta(description="an object")]
_Objects = Annotated[tuple[_Json, ...], Meta(description="a list of objects")]
_SHAPES = f"a list of at most {MAX_RANK} sizes, each 0 or more and at most {INT32_MAX}"


class _Message(msgspec.Struct):
    inputs: _Objects
    outputs: _Objects = ()
    parameters: _Object | None = None
    id: str | None = None


class _MessageParameters(msgspec.Struct):
    binary_data_output: bool = False
    non_finite: NonFinite | None = None


class _Tensor(msgspec.Struct):
    name: str
    parameters: _Object | None = None


class _TensorParameters(msgspec.Struct):
    binary_data: bool | None = None
    binary_data_size: int | None = None


class _Input(msgspec.Struct):
    datatype: str
    shape: Annotated[list[fields.Count], Meta(max_length=MAX_RANK, description=_SHAPES)]
    data: Annotated[list[object], Meta(description="a list")] | None = None


_Entries = dict[str, tuple[_Json, _TensorParameters]]


@dataclasses.dataclass(frozen=True)
class Inference:
    """`outputs` tells for each one asked for whether to send it as bytes; None asks for all."""

    id: str | None
    arrays: list[Array]
    outputs: Mapping[str, bool] | None
    binary: bool
    non_finite: str


def _describe(name: str, specs: list[ArraySpec]) -> dict[str, Any]:
    first, *others = map(tensors.as_numbers, specs)
    if first.dtype not in _NAMES:
        raise SpecError(
            f"The tensor {name!r} has dtype {first.dtype}, which the protocol lacks.",
            Suggestion(f"export a function that takes and returns only {', '.join(DATATYPES)}."),
        )
    shape = [
        size if isinstance(size, int) and all(s.shape[i : i + 1] == (size,) for s in others) else -1
        for i, size in enumerate(first.shape)
    ]
    return {"name": name, "datatype": _NAMES[first.dtype], "shape": shape}


def _configured(tensor: Mapping[str, Any]) -> dict[str, Any]:
    """A tensor's metadata as Triton's model configuration has it."""
    entry = {"name": tensor["name"], "data_type": f"TYPE_{tensor['datatype']}"}
    return entry | {"dims": tensor["shape"]}


class Codec:
    """Reads and writes one model's messages.

    Args:
        non_finite: For requests that do not choose.

    Attributes:
        metadata: The protocol's description of the model.
        config: Triton's. Its `max_batch_size` of 0 says that shapes list all their axes.
    """

    def __init__(self, name: str, package: Package, non_finite: str) -> None:
        self._name = name
        self._non_finite = non_finite
        self._inputs = tensors.inputs(package)
        self._rows = {variant.row_dim for variant in package.variants if variant.rows}
        self._outputs: dict[str, list[ArraySpec]] = {}
        for variant in package.variants:
            for key, spec in tensors.outputs(variant).items():
                self._outputs.setdefault(key, []).append(spec)
        self.metadata: dict[str, Any] = {
            "name": name,
            "versions": ["1"],
            "platform": "polyshape",
            "inputs": [_describe(key, [spec]) for key, spec in self._inputs.items()],
            "outputs": [_describe(key, specs) for key, specs in self._outputs.items()],
        }
        self.config = {
            "name": name,
            "platform": "polyshape",
            "backend": "polyshape",
            "max_batch_size": 0,
            "input": [*map(_configured, self.metadata["inputs"])],
            "output": [*map(_configured, self.metadata["outputs"])],
        }

    def decode(
        self,
        body: bytes,
        header_length: str | None,
        check: Callable[[list[Array]], None] | None = None,
    ) -> Inference:
        """`check` gets arrays of a long request's shapes, to refuse it before its data is read."""
        split = len(body)
        if header_length is not None:
            digits = header_length.isascii() and header_length.isdigit() and len(header_length) < 20
            split = int(header_length) if digits else -1
            if split == 0:
                return self._decode_raw(body)
            if not 0 < split <= len(body):
                raise ShapeError(
                    f"{HEADER_LENGTH} must be from 0 to the body's {len(body)} bytes; it is "
                    f"{header_length[:40]!r}."
                )
        message = fields.read(_Message, bodies.parse(body[:split]), "The request's ")
        chosen = fields.read(_MessageParameters, message.parameters or {}, "The parameter ")
        entries = _by_name(message.inputs, self._inputs, "input")
        rest = memoryview(body)[split:]
        if check and split > _LONG_JSON:
            check(self._arrays(entries, rest, only_shapes=True))
        arrays = self._arrays(entries, rest, only_shapes=False)
        binary = chosen.binary_data_output
        outputs = {
            name: binary if own.binary_data is None else own.binary_data
            for name, (_, own) in _by_name(message.outputs, self._outputs, "output").items()
        }
        non_finite = chosen.non_finite or self._non_finite
        return Inference(message.id, arrays, outputs or None, binary, non_finite)

    def _arrays(self, entries: _Entries, rest: memoryview, only_shapes: bool) -> list[Array]:
        given = {}
        for name, (entry, parameters) in entries.items():
            spec = self._inputs[name]
            is_plain = not (isinstance(spec, tensors.SizeSpec) or is_key(spec.dtype))
            stand_in = np.zeros((), spec.dtype) if only_shapes and is_plain else None
            given[name], rest = _tensor(name, entry, parameters.binary_data_size, rest, stand_in)
        if len(rest):
            raise ShapeError(f"The request ends in {len(rest)} bytes that belong to no input.")
        return tensors.arguments(self._inputs, given)

    def _decode_raw(self, body: bytes) -> Inference:
        """Triton's raw request: the bytes of the only input, whose count gives its shape."""
        with_header = Suggestion(f"send a JSON header, and its length as {HEADER_LENGTH}.")
        if len(self._inputs) != 1:
            raise ShapeError(
                f"A raw binary request needs a model of one input, not {len(self._inputs)}.",
                with_header,
            )
        (tensor,) = self.metadata["inputs"]
        name, datatype, shape = tensor["name"], tensor["datatype"], list(tensor["shape"])
        if shape.count(-1) == 2 and str(self._inputs[name].shape[0]) in self._rows:
            shape[0] = 1  # As in Triton, it is a batch of one.
        if shape.count(-1) > 1:
            raise ShapeError(
                f"A raw binary request cannot tell the sizes of {name!r}, {tensor['shape']}.",
                with_header,
            )
        step = DATATYPES[datatype].itemsize * math.prod(size for size in shape if size != -1)
        count = len(body) // step if step and -1 in shape else 1
        if count * step != len(body):
            raise ShapeError(
                f"The input {name!r}, {datatype}{shape}, needs "
                f"{'a multiple of ' if -1 in shape else ''}{step} bytes; the body has {len(body)}."
            )
        shape = [count if size == -1 else size for size in shape]
        given = {name: _from_bytes(memoryview(body), datatype).reshape(shape)}
        return Inference(None, tensors.arguments(self._inputs, given), None, True, self._non_finite)

    def encode(self, request: Inference, results: Mapping[str, Array]) -> tuple[bytes, int | None]:
        """The body, and the length of its JSON if tensors follow that."""
        outputs, blobs = [], []
        for name, binary in (request.outputs or dict.fromkeys(results, request.binary)).items():
            if name not in results:
                raise ShapeError(f"The model has no output {name!r} at these sizes.")
            x = results[name]
            entry = {"name": name, "datatype": _NAMES[x.dtype], "shape": x.shape}
            if binary:
                blobs.append(x.tobytes())
                outputs.append(json.dumps(entry | {"parameters": {"binary_data_size": x.nbytes}}))
            else:
                outputs.append(_with_list(entry, "data", _numbers(x, request.non_finite)))
        message = {"model_name": self._name, "model_version": "1"}
        if request.id is not None:
            message["id"] = request.id
        head = _with_list(message, "outputs", outputs).encode()
        return b"".join([head, *blobs]), len(head) if blobs else None


def _with_list(others: Mapping[str, object], key: str, items: Iterable[str]) -> str:
    """A JSON object of `others`, and under `key` a list whose items are JSON text already."""
    return f'{json.dumps(others)[:-1]}, "{key}": [{", ".join(items)}]}}'


def _numbers(x: Array, non_finite: str) -> Iterator[str]:
    """The elements as JSON, a run at a time: `json.dumps` lets no other thread run."""
    flat = x.reshape(-1)
    for start in range(0, flat.size, _RUN):
        text = json.dumps(flat[start : start + _RUN].tolist())[1:-1]
        yield re.sub("NaN|-?Infinity", r'"\g<0>"', text) if non_finite == "string" else text


def _by_name(listed: Sequence[_Json], known: Mapping[str, object], what: str) -> _Entries:
    """The inputs or the outputs of a request, each with its parameters."""
    heads = [fields.read(_Tensor, entry, f"Each {what}'s ") for entry in listed]
    tensors.check_names([head.name for head in heads], known, what, what == "input")
    found = {}
    for head, entry in zip(heads, listed, strict=True):
        owner, given = f"{what} {head.name!r}", head.parameters or {}
        for key in filter(given.get, ("shared_memory_region", "classification")):
            raise ShapeError(f"The {owner} asks for {key!r}, which this server lacks.")
        found[head.name] = entry, fields.read(_TensorParameters, given, f"In the {owner}, ")
    return found


def _tensor(
    name: str, entry: _Json, size: int | None, rest: memoryview, stand_in: Array | None
) -> tuple[Array, memoryview]:
    """An input, and the bytes left for those after it. A `stand_in` replaces its JSON numbers."""
    owner, tensor = f"The input {name!r}", fields.read(_Input, entry, f"In the input {name!r}, ")
    datatype, shape = tensor.datatype, tensor.shape
    if datatype not in DATATYPES:
        raise ShapeError(
            f"{owner} has datatype {datatype[:40]!r}; use one of {', '.join(DATATYPES)}."
        )
    if math.prod(filter(None, shape)) > INT32_MAX:
        raise ShapeError(f"{owner} has the shape {shape}; at most {INT32_MAX} elements fit.")
    if (size is None) == (tensor.data is None):
        raise ShapeError(f"{owner} needs either data or a binary_data_size, and not both.")
    dtype, count = DATATYPES[datatype], math.prod(shape)
    if size is None and stand_in is not None:
        return np.broadcast_to(stand_in, shape), rest
    if size is None:
        # The shape has passed the limits, so no more than it allows is converted.
        if math.prod(filter(None, given := _outline(tensor.data))) > math.prod(filter(None, shape)):
            raise ShapeError(f"{owner} has the shape {shape}, but its data has {given[:32]}.")
        x = tensors.from_json(tensor.data, dtype, name)
        if x.size != count or (x.ndim > 1 and count and list(x.shape) != shape):
            raise ShapeError(f"{owner} has the shape {shape}, but its data has {list(x.shape)}.")
        return x.reshape(shape), rest
    if size != count * dtype.itemsize or size > len(rest):
        raise ShapeError(
            f"{owner} needs {count * dtype.itemsize} bytes for {datatype}{shape}; its "
            f"binary_data_size is {size}, and {len(rest)} bytes are left in the body."
        )
    return _from_bytes(rest[:size], datatype).reshape(shape), rest[size:]


def _outline(data: object) -> list[int]:
    """The shape of nested lists, going by the first of each."""
    shape = []
    while type(data) is list:
        shape.append(len(data))
        data = next(iter(data), None)
    return shape


def _from_bytes(raw: memoryview, datatype: str) -> Array:
    data = np.frombuffer(raw, np.uint8)
    return data != 0 if datatype == "BOOL" else data.copy().view(DATATYPES[datatype])
