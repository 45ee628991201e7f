"""Custom kernels: shape functions for refinement, and rules for padding."""

import ctypes
import pathlib
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

import polyshape as ps
from tests.harness import assert_same, check, floats, line_of, strategies

CALLS = [(floats(n, m),) for n in (5, 7) for m in (3, 4)]


@pytest.fixture(autouse=True)
def empty_registries(monkeypatch):
    monkeypatch.setattr("polyshape.bucketing.custom._REGISTERED", {})
    monkeypatch.setattr("polyshape.lowering.rules.custom_calls.SHAPE_FUNCTIONS", {})


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """Builds and registers tests/bucketing/kernel.cc."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler, which .ci/run installs")
    library = tmp_path_factory.mktemp("kernel") / "kernel.so"
    source = pathlib.Path(__file__).with_name("kernel.cc")
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", f"-I{jax.ffi.include_dir()}"]
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    jax.ffi.register_ffi_target(
        "running_sums", jax.ffi.pycapsule(ctypes.CDLL(library).running_sums)
    )


def reference(x):
    return jnp.tile(x, 2).cumsum(1).mean(0)


def through_ffi(x):
    result = jax.ShapeDtypeStruct((x.shape[0], 2 * x.shape[1]), x.dtype)
    return jax.ffi.ffi_call("running_sums", result)(x).mean(0)


def _lower_without_shapes(ctx, x):
    """A hand-written lowering, which does not pass the result's shape as `jax.ffi` does."""
    shape = [
        d if isinstance(d, int) else ir.ShapedType.get_dynamic_size()
        for d in ctx.avals_out[0].shape
    ]
    result = ir.RankedTensorType.get(shape, ir.F32Type.get())
    call = stablehlo.CustomCallOp(
        [result],
        [x],
        "running_sums",
        backend_config=ir.DictAttr.get({}),
        api_version=mlir.i32_attr(4),
    )
    return call.results


sums_p = jax.extend.core.Primitive("running_sums")
sums_p.def_abstract_eval(lambda x: x.update(shape=(x.shape[0], 2 * x.shape[1])))
mlir.register_lowering(sums_p, _lower_without_shapes)


def through_primitive(x):
    return sums_p.bind(x).mean(0)


def test_a_kernel_without_a_rule_is_never_run_on_padding(kernel, reloaded):
    with pytest.warns(ps.FallbackWarning, match="running_sums"):
        model = reloaded(ps.export(through_ffi, *CALLS[0], dynamic_axes=("n, m",)))
    assert strategies(model) == {"n": "exact", "m": "exact"}
    check(model, reference, CALLS, compiles=4)


def test_declared_axes(kernel, reloaded):
    ps.register_padding("running_sums", "rows _")
    with pytest.warns(ps.FallbackWarning, match="'m'"):
        model = reloaded(ps.export(through_ffi, *CALLS[0], dynamic_axes=("n, m",)))
    assert strategies(model) == {"n": "padded", "m": "exact"}
    check(model, reference, CALLS, compiles=2)


def test_a_rule_as_a_function(kernel):
    def rule(op, x):
        sums, width = op(x.masked(0)), x.data.shape[1]
        column = jnp.arange(2 * width)
        return sums[:, jnp.where(column < x.sizes[1], column, column - x.sizes[1] + width)]

    ps.register_padding(sums_p, rule)
    check(
        ps.jit(through_primitive, dynamic_axes=("n, m",), strict=True), reference, CALLS, compiles=1
    )


def exported_primitive():
    allowed = [jax.export.DisabledSafetyCheck.custom_call("running_sums")]
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, m"), np.float32)
    return jax.export.export(jax.jit(through_primitive), disabled_checks=allowed)(spec)


def test_a_shape_is_never_guessed(kernel):
    with pytest.raises(
        ps.RefinementError, match=r"(?s)running_sums.*register_shape_function"
    ) as caught:
        ps.from_exported(exported_primitive())
    assert caught.value.location.endswith(line_of(through_primitive, "bind"))
    ps.register_shape_function("running_sums", lambda x: [x[:1]])
    with pytest.raises(ps.RefinementError, match=r"returned \[\(5,\)\]"):
        ps.from_exported(exported_primitive())(*CALLS[0])
    ps.register_shape_function("running_sums", lambda x: [(x[0], 2 * x[1])])
    check(ps.from_exported(exported_primitive()), reference, CALLS, compiles=4)


def test_a_module_that_refinement_cannot_resolve_is_baked(kernel, reloaded):
    ps.register_padding(sums_p, "... _")
    with pytest.raises(ps.ExportError, match="max=") as caught:
        ps.export(through_primitive, floats(2, 3), dynamic_axes=(["n"],))
    model = reloaded(ps.export(through_primitive, floats(2, 3), **caught.value.suggestion.options))
    report = model.explain().dims["n"]
    assert report.strategy == "baked" and "running_sums" in report.reason
    assert report.location == line_of(through_primitive, "bind")
    check(model, reference, [(floats(n, 3),) for n in (1, 5, 7, 8, 9)], compiles=3)


def test_a_pallas_kernel(reloaded):
    def body(x, out):
        out[...] = x[...] - x[...].max()

    def rows(x):
        block = pallas.BlockSpec((1, x.shape[1]), lambda i: (i, 0))
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(
            body, shape, grid=x.shape[:1], in_specs=[block], out_specs=block, interpret=True
        )(x)

    def fn(x):
        return ps.with_padding(rows, "n _")(x).mean(0)

    calls = [(floats(n, 4),) for n in (5, 7, 8)]
    for model in (
        reloaded(ps.export(fn, *calls[0], dynamic_axes=([0],))),
        ps.jit(fn, dynamic_axes=([0],)),
    ):
        check(model, lambda x: (x - x.max(1, keepdims=True)).mean(0), calls, compiles=1)


def test_a_wrapped_function_can_be_transformed():
    wrapped, x = ps.with_padding(jax.nn.softmax, "n _"), floats(2, 3, 4)
    for transform in (lambda f: f, jax.jit, jax.vmap, jax.jacrev):
        assert_same(transform(wrapped)(x), transform(jax.nn.softmax)(x))


@pytest.mark.parametrize(("target", "rule"), [(jnp.sin, "n"), ("target", "n -> n"), ("target", 3)])
def test_bad_registrations(target, rule):
    with pytest.raises(ps.SpecError):
        ps.register_padding(target, rule)


def _in_blocks(x, scale):
    assert len(x) % 8 == 0
    return jax.nn.softmax(x.reshape(-1, 8, 4) * scale).reshape(x.shape), x.T


def _partitioned():
    fn = custom_partitioning(lambda x: jax.nn.softmax(x))
    fn.def_partition(
        lambda mesh, taken, made: (mesh, jax.nn.softmax, made.sharding, (taken[0].sharding,)),
        sharding_rule="i j k -> i j k",
    )
    return fn


@pytest.mark.parametrize("how", ["jit", "file"])
def test_a_kernel_that_takes_only_whole_blocks(how, reloaded):
    def fn(x):
        rows, columns = ps.with_padding(_in_blocks, "n _, _")(x, jnp.arange(4.0))
        return rows.mean(0), columns

    calls = [(floats(n, 4),) for n in (3, 19, 24, 27)]
    options = {"dynamic_axes": ([0],), "buckets": [4, 32], "strict": True}
    model = ps.jit(fn, **options) if how == "jit" else reloaded(ps.export(fn, *calls[1], **options))
    check(model, lambda x: (jax.nn.softmax(x * jnp.arange(4.0)).mean(0), x.T), calls, compiles=2)


def test_a_block_that_the_kernel_does_not_check():
    def whole_blocks(x):
        return jnp.where(jnp.arange(len(x)) < len(x) // 6 * 6, 2 * x, np.nan)

    assert_same(ps.with_padding(whole_blocks, "n", multiple_of=6)(floats(7)), 2 * floats(7))
    with pytest.raises(ps.SpecError, match="cannot be cut"):
        ps.with_padding(lambda x: x.reshape(-1, 8).sum(1), "n")(floats(7))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_kernel_with_custom_partitioning(is_sharded):
    kernel = _partitioned()

    def fn(x):
        return ps.with_padding(kernel, "_ n _")(x).mean(1)

    mesh = jax.sharding.Mesh(jax.devices(), "data")
    calls = [(floats(4, n, 3),) for n in (5, 7, 8)]
    if is_sharded:
        calls = jax.device_put(calls, jax.NamedSharding(mesh, jax.P("data")))
    jitted = ps.jit(fn, dynamic_axes=([1],), strict=True)
    assert_same([jitted(*x) for x in calls], [jax.nn.softmax(*x).mean(1) for x in calls])
