"""Result shapes of the remaining ops, which are emitted as they are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from jaxlib.mlir.dialects import stablehlo

from polyshape.lowering import fourier
from polyshape.lowering.dims import Shape, Size
from polyshape.lowering.program import Value, array_attribute, joined
from polyshape.lowering.site import OpSite, rule

_LIKE_FIRST_OPERAND = """
    cholesky dynamic_update_slice select_and_scatter batch_norm_inference sdy.sharding_constraint
    sdy.reshard sdy.propagation_barrier @Sharding @LayoutConstraint @annotate_device_placement
    @mhlo.erf @mhlo.tan
"""
_LIKE_EACH_OPERAND = """
    sort scatter optimization_barrier all_reduce collective_permute collective_broadcast
    collective_reduce cross-replica-sum
"""
_ALWAYS_STATIC = "dynamic_slice after_all create_token rng_bit_generator partition_id replica_id"
# For some ops, the shapes of their results. None stands for those that are declared.
_SHAPES: dict[str, Callable[..., Sequence[Sequence[Size]] | None]] = {
    _LIKE_FIRST_OPERAND: lambda site, x, *_: [x.dims],
    _LIKE_EACH_OPERAND: lambda site, *operands: [x.dims for x in operands],
    _ALWAYS_STATIC: lambda *_: None,
    "func.return return sdy.return": lambda *_: [],
    "batch_norm_training batch_norm_grad": lambda site, x, y, *_: [x.dims, y.dims, y.dims],
    "broadcast": lambda site, x: [(*site.ints("broadcast_sizes"), *x.dims)],
    "chlo.top_k": lambda site, x: [(*x.dims[:-1], site.scalar("k"))] * 2,
    "dot": lambda site, left, right: [left.dims[:-1] + right.dims[1:]],
    "transpose": lambda site, x: [[x.dims[axis] for axis in site.ints("permutation")]],
    "triangular_solve": lambda site, a, b: [b.dims],
}


def _emit(ops: str, site: OpSite, *operands: Value) -> list[Value]:
    return site.emit(_SHAPES[ops](site, *operands))


for _ops in _SHAPES:
    rule(*_ops.split())(functools.partial(_emit, _ops))


@rule("bitcast_convert")
def bitcast_convert(site: OpSite, x: Value) -> list[Value]:
    # A change of width adds or removes a last axis, which is static.
    rank = len(site.lifter.declared(site.op.result.type).shape or ())
    return site.emit([(*x.dims, -1)[:rank]])


@rule("reduce")
def reduce(site: OpSite, *operands: Value) -> list[Value]:
    axes = site.ints("dimensions")
    shape = [size for axis, size in enumerate(operands[0].dims) if axis not in axes]
    return site.emit([shape] * (len(operands) // 2))


@rule("dot_general")
def dot_general(site: OpSite, left: Value, right: Value) -> list[Value]:
    numbers = stablehlo.DotDimensionNumbers(site.attribute("dot_dimension_numbers"))
    shape = [left.dims[axis] for axis in numbers.lhs_batching_dimensions]
    for x, used in (
        (left, numbers.lhs_batching_dimensions + numbers.lhs_contracting_dimensions),
        (right, numbers.rhs_batching_dimensions + numbers.rhs_contracting_dimensions),
    ):
        shape += [size for axis, size in enumerate(x.dims) if axis not in used]
    return site.emit([shape])


@rule("einsum", "unary_einsum")
def einsum(site: OpSite, *operands: Value) -> list[Value]:
    inputs, _, output = site.scalar("einsum_config").replace(" ", "").partition("->")
    if "." in inputs:
        return site.emit()
    terms = zip(inputs.split(","), operands, strict=True)
    sizes = {letter: size for term, x in terms for letter, size in zip(term, x.dims, strict=True)}
    return site.emit([[sizes[letter] for letter in output]])


@rule("torch_index_select")
def index_select(site: OpSite, x: Value, index: Value) -> list[Value]:
    axis = site.scalar("dim") % len(x.dims)
    return site.emit([x.dims[:axis] + index.dims[site.scalar("batch_dims") :] + x.dims[axis + 1 :]])


def _fft_shape(x: Value, kind: str, length: Size) -> Shape:
    return (*x.dims[:-1], {"RFFT": length // 2 + 1, "IRFFT": length}.get(kind, x.dims[-1]))


@rule("fft")
def fft(site: OpSite, x: Value) -> list[Value]:
    kind = stablehlo.FftTypeAttr(site.attribute("fft_type")).value
    return site.emit([_fft_shape(x, kind, site.ints("fft_length")[-1])])


@rule(f"@{fourier.TARGET}")
def dynamic_fft(site: OpSite, x: Value, lengths: Value) -> list[Value]:
    kind, sizes = site.scalar("backend_config"), site.sizes(lengths, "length")
    if kind not in ("FFT", "IFFT", "RFFT", "IRFFT") or not sizes:
        raise site.error("it is no kind of FFT")
    (result,) = site.results([_fft_shape(x, kind, sizes[-1])])
    if 0 in x.dims or 0 in result.dims:
        return [site.zeros(result)]
    fft_type = (f"#stablehlo<fft_type {kind}>",)
    return [site.build("fft", [x], result, fft_type=fft_type, fft_length=array_attribute(sizes))]


@rule("rng")
def rng(site: OpSite, low: Value, high: Value, shape: Value) -> list[Value]:
    sizes = site.sizes(shape, "shape")
    literal = site.constant(shape.fresh(), *joined("[", sizes, "]")) if sizes else shape
    return site.emit([sizes], operands=[low, high, literal], effectful=True)
