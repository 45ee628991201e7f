"""The server's options, and the limits that refuse a request from its shapes alone.

The size of a body says little: rows may be empty, zeros compress, and an int may be a size.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from polyshape.generation.prefixes import DEFAULT_BYTES
from polyshape.inputs.fields import Finite, Limit
from polyshape.ir.package import Package
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.lowering.types import Array
from polyshape.serving import tensors
from polyshape.tables import Table

MAX_SIZE = 2**16
MAX_ROWS = 2**16
MAX_RESULT_BYTES = 256 * 2**20
_Bytes = Annotated[float, Meta(gt=0, description="a number of bytes above 0")]
# How JSON results spell NaN and the infinities: bare, as Python does, or in quotes.
NonFinite = Annotated[Literal["literal", "string"], Meta(description="'literal' or 'string'")]


class ServerOptions(msgspec.Struct, frozen=True):
    """A limit that is given always holds. A default gives way to an exported `max`.

    Attributes:
        max_batch: The most requests that are merged (32), and sequences decoded at once (16).
        max_queue: The most that may wait. More get a 503, or a 429 for completions.
        max_body_bytes: For a request's body, before and after decompression.
        max_size: For each dimension but the rows.
        max_rows: For the dimension whose rows are independent, and so are run a batch at a time.
        max_result_bytes: For all results together. The default holds if a dimension has no `max`.
        timeout: The seconds after which a request gets a 504, and a run counts as stuck. For a
            stream they count from its last event.
        non_finite: For requests that do not choose.
        name: The model's, in place of the file's stem.
        drain_seconds: How long requests may go on once the process is told to stop.
        prefix_cache_bytes: As for `ps.Generator`.
    """

    max_batch: Limit | None = None
    max_queue: Limit = 256
    max_body_bytes: Limit = 64 * 2**20
    max_size: Limit | None = None
    max_rows: Limit | None = None
    max_result_bytes: _Bytes | None = None
    timeout: Annotated[float, Meta(gt=0, description="a number of seconds above 0")] = 60.0
    non_finite: NonFinite = "literal"
    name: Annotated[str, Meta(min_length=1, description="a string that is not empty")] | None = None
    drain_seconds: Finite = 30.0
    prefix_cache_bytes: Annotated[int, Meta(ge=0, description="0 or more")] = DEFAULT_BYTES

    def check_result(self, size: int, what: str) -> None:
        limit = self.max_result_bytes or MAX_RESULT_BYTES
        if size > limit:
            raise ShapeError(
                f"{what} take {size} bytes; this server returns up to {limit:.0f}.",
                Suggestion("send a smaller request, or raise the server's max_result_bytes."),
            )


class Limits:
    """Those on the calls of one model."""

    def __init__(self, package: Package, options: ServerOptions) -> None:
        self._package, self._options = package, options
        exported = package.signature.limits
        rows = {variant.row_dim for variant in package.variants if variant.rows}
        # For each dimension, its limit and the option that sets it.
        self._dims: dict[str, tuple[int, str]] = {}
        for name, high in exported.items():
            if name in rows:
                self._dims[name] = options.max_rows or high or MAX_ROWS, "max_rows"
            else:
                self._dims[name] = options.max_size or high or MAX_SIZE, "max_size"
        self._limits_results = options.max_result_bytes or None in exported.values()
        self._passed: Table[tuple[tuple[int, ...], ...], bool] = Table()

    def check(self, arrays: Sequence[Array]) -> None:
        """Raises a `ShapeError` if a call with these arrays is past a limit, or does not fit."""
        shapes = tuple(map(np.shape, arrays))
        if shapes not in self._passed:
            self._check_sizes(self._package.signature.bind(shapes))
            self._passed.put(shapes, True)

    def _check_sizes(self, sizes: Mapping[str, int]) -> None:
        for name, (limit, option) in self._dims.items():
            if sizes[name] > limit:
                raise ShapeError(
                    f"{name} is {sizes[name]}{self._package.signature.origin(name)}; this server "
                    f"takes sizes up to {limit}.",
                    Suggestion(f"send a smaller request, or raise the server's {option}."),
                )
        if self._limits_results:
            what = f"The results at {format_sizes(sizes)} would"
            self._options.check_result(self._bytes(sizes), what)

    def _bytes(self, sizes: Mapping[str, int]) -> int:
        """The results' bytes. A size that depends on the data counts at its upper limit."""
        variant = self._package.variant(sizes)
        values = variant.largest(variant.values(self._package.traced_sizes(sizes)))
        specs = map(tensors.as_numbers, variant.outputs)
        return sum(math.prod(spec.at(values)) * int(spec.dtype.itemsize) for spec in specs)
