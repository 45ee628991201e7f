"""Our refinement pass, against upstream's and against per-shape `jax.jit`."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxlib.mlir import ir

import polyshape as ps
from polyshape._model import method_of
from polyshape.lowering import backend, compat
from polyshape.lowering.dims import var
from polyshape.lowering.lifted import Lifted, read_module
from polyshape.lowering.site import RULES
from polyshape.runtime.batching import mapping
from tests import golden
from tests.bucketing.op_cases import CASES, DTYPES
from tests.gpu import cudnn
from tests.harness import assert_same, check, floats
from tests.lowering import mlir_cases

STOCK = [name for name, case in CASES.items() if case.stock]


def spec(shape, dtype=np.float32, **options):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, **options), dtype)


def exported(fn, *specs, **options):
    return jax.export.export(jax.jit(fn), **options)(*specs)


@functools.cache
def export_case(name):
    case = CASES[name]
    scope = jax.export.SymbolicScope([f"{n} >= {case.least}" for n in case.names])
    dtypes = {**DTYPES, "key": jax.random.key(0).dtype}
    with jax.enable_x64(case.x64):
        specs = [spec(shape, dtypes[kind], scope=scope) for kind, shape in case.arguments]
        unstable = [jax.export.DisabledSafetyCheck.custom_call("cuhybrid_eig_real")]
        return exported(case.fn, *specs, platforms=["cuda", "cpu"], disabled_checks=unstable)


def assert_static(text):
    assert not re.search(r"[<x]\?|dynamic_(broad|resh|iota|pad|conv|gather|red|top|app|rng)", text)
    assert not re.search("real_dynamic|shape_assertion|get_dimension|indices_of_shape", text)
    with compat.ir_context():
        assert ir.Module.parse(text).operation.verify()


def assert_refines_for_cuda(model, sizes):
    """The exact and the padded module, and those for `map` and for growing axes if they exist."""
    runner = method_of(model).runner
    padded = runner.decide(sizes)
    launches = [padded, runner.decide(sizes, unpadded=True), runner.decide(sizes, grows=True)]
    for instance in {*(x.instance for x in launches), *mapping.batches(runner, padded, 2).values()}:
        text = instance.program.body.text(instance.capacities, "cuda")
        assert_static(text)
        assert "lapack" not in text


def test_the_table_is_large_enough():
    assert len(STOCK) >= 150


def lift_text(text, shape):
    with compat.ir_context():
        return Lifted(ir.Module.parse(text), [shape], {"n": (1, 2**31 - 1)})


def run_module(module, x, like):
    return jax.jit(lambda x: backend.call(lambda _: backend.bytecode(module), [x], [like])[0])(x)


@pytest.mark.parametrize("name", mlir_cases.ROWS)
def test_ops_that_jax_does_not_emit(name):
    body, result, fn = mlir_cases.ROWS[name]
    lifted = lift_text(mlir_cases.module_text(body, result), (var("n"), 3))
    for n in (1, 5, 13):
        x, module = floats(n, 3), lifted.refine({"n": n})
        assert_static(str(module))
        expected = jax.jit(fn)(x)
        assert_same(run_module(module, x, expected), expected)


def test_a_slice_between_two_computed_places_is_refused():
    text = mlir_cases.module_text(mlir_cases.slice_from("add", "maximum"), mlir_cases.T)
    with pytest.raises(ps.RefinementError, match="nor its start plus a size"):
        lift_text(text, (var("n"), 3))


def sharded(x):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")

    @jax.shard_map(mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    def local(y):
        gathered = lax.all_gather(y, "d", tiled=True)
        swapped = lax.all_to_all(y, "d", 1, 0, tiled=True)
        moved = lax.ppermute(y, "d", [(0, 1), (1, 0)])
        return (
            lax.psum(y, "d") + lax.psum_scatter(gathered, "d", tiled=True) + moved + swapped.sum()
        )

    return local(lax.with_sharding_constraint(2 * x, jax.NamedSharding(mesh, jax.P("d"))))


def test_sharding_ops_and_collectives():
    model = ps.from_exported(exported(sharded, spec("2*n, 4")))
    check(model, sharded, [(floats(2, 4),), (floats(6, 4),)], compiles=2)


@pytest.mark.long
def test_every_rule_has_a_case():
    modules = [read_module(export_case(name).mlir_module_serialized) for name in STOCK]
    modules.append(read_module(exported(sharded, spec("2*n, 4")).mlir_module_serialized))
    offering = method_of(golden.export_attention()).package.variants[0].main
    modules.append(read_module(offering.body.data))
    with cudnn.installed():
        fused = jax.jit(functools.partial(cudnn.attend, way="plain")).trace(
            *cudnn.arguments(1, 2, 2)
        )
        modules.append(fused.lower(lowering_platforms=("cuda",)).compiler_ir())
    with compat.ir_context():
        modules += [
            ir.Module.parse(mlir_cases.module_text(*row[:2])) for row in mlir_cases.ROWS.values()
        ]
    seen = set()

    def visit(op):
        seen.add(op.name)
        if op.name == "stablehlo.custom_call":
            seen.add("@" + op.attributes["call_target_name"].value)
        return ir.WalkResult.ADVANCE

    for module in modules:
        module.operation.walk(visit)
    exercised = {RULES[name] for name in seen if name in RULES}
    assert [name for name, rule in RULES.items() if rule not in exercised] == []


def test_every_stablehlo_op_has_a_rule_or_a_reason():
    from jaxlib.mlir.dialects import stablehlo

    ops = {c.OPERATION_NAME for c in vars(stablehlo).values() if hasattr(c, "OPERATION_NAME")}
    without = {name.removeprefix("stablehlo.") for name in ops - RULES.keys()}
    # Results from outside the program have no shape to infer, and tuples must be static.
    external = {"infeed", "outfeed", "recv", "send", "async_start", "async_done"}
    assert without <= {"return", "tuple", "get_tuple_element", *external}


def test_bytes_can_be_served_saved_and_loaded(reloaded):
    def fn(pair, *, scale):
        return {"sum": pair[0].sum(0) * scale, "rest": pair[1][1:]}

    x = spec("n, 3", constraints=["n >= 2"])
    blob = jax.export.export(jax.jit(fn))((x, x), scale=np.float32(1)).serialize()
    model = reloaded(ps.from_exported(bytes(blob)))
    for n in (2, 5, 2):
        pair = floats(n, 3), floats(n, 3, seed=1)
        assert_same(model(pair, scale=np.float32(3)), jax.jit(fn)(pair, scale=np.float32(3)))
    assert model.stats.compiles == 2
    with pytest.raises(ps.ShapeError, match="n=1"):
        model((floats(1, 3), floats(1, 3)), scale=np.float32(3))


def test_a_failed_assertion_shows_the_sizes():
    artifact = exported(jnp.sum, spec("n", constraints=["n <= 6"]))
    model = ps.from_exported(dataclasses.replace(artifact, in_avals=(jax.typeof(spec("n")),)))
    assert_same(model(floats(6)), jnp.sum(floats(6)))
    with pytest.raises(ps.ShapeError, match=r"At n=9: .*n <= 6.*found -3"):
        model(floats(9))


@pytest.mark.parametrize("bad", [b"", b"not an artifact", "text", None])
def test_from_exported_refuses_other_things(bad):
    with pytest.raises(ps.ArtifactError):
        ps.from_exported(bad)


def test_dropped_arguments_and_large_constants():
    table = floats(100, 50)

    def fn(unused, x):
        return x @ table

    model = ps.from_exported(exported(fn, floats(2), floats(3, 100)))
    check(model, fn, [(floats(2), floats(3, 100))], compiles=1)


def test_ordered_effects_thread_tokens():
    from jax._src import effects

    class Tick(effects.Effect):
        pass

    for kinds in (effects.ordered_effects, effects.lowerable_effects):
        kinds.add_type(Tick)
    tick, effect = jax.extend.core.Primitive("tick"), Tick()
    tick.def_effectful_abstract_eval(lambda x: (x, {effect}))
    compat.register_lowering(tick, lambda ctx, x: ctx.set_tokens_out(ctx.tokens_in) or [x])
    artifact = exported(lambda x: tick.bind(x).cumsum(), spec("n"))
    assert artifact.ordered_effects
    check(ps.from_exported(artifact), jnp.cumsum, [(floats(3),), (floats(5),)], compiles=2)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_bitcasts_that_change_width(dtype):
    def fn(x):
        narrow = lax.bitcast_convert_type(x, dtype)
        return narrow.reshape(-1), lax.bitcast_convert_type(narrow, np.int32)

    calls = [(np.arange(n, dtype=np.int32) * 999,) for n in (1, 5, 7)]
    check(ps.from_exported(exported(fn, spec("n", np.int32))), fn, calls, compiles=3)
    check(ps.export(fn, *calls[0], dynamic_axes=("n",)), fn, calls, compiles=2)


def test_one_function_with_two_shapes_is_specialised_and_not_inlined():
    text = """module {
      func.func public @main(%x: tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf32>) {
        %a = call @f(%x) : (tensor<?xf32>) -> tensor<?xf32>
        %b = call @f(%a) : (tensor<?xf32>) -> tensor<?xf32>
        %c = call @f(%x) : (tensor<?xf32>) -> tensor<?xf32>
        return %b, %c : tensor<?xf32>, tensor<?xf32> }
      func.func private @f(%x: tensor<?xf32>) -> tensor<?xf32> {
        %y = stablehlo.concatenate %x, %x, dim = 0 : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
        return %y : tensor<?xf32> } }"""
    refined = str(lift_text(text, (var("n"),)).refine({"n": 3}))
    assert (refined.count("func.func"), refined.count("call @")) == (3, 3)
    assert "-> (tensor<12xf32>, tensor<6xf32>)" in refined


def test_bounded_arguments():
    bounded = "tensor<?x3xf32, #stablehlo.bounds<8, ?>>"
    text = mlir_cases.module_text(f"%y = stablehlo.add %x, %x : {bounded}", bounded, bounded)
    lifted = lift_text(text, (var("n"), 3))
    refined = str(lifted.refine({"n": 8}))
    assert "tensor<8x3xf32>" in refined and "bounds" not in refined
    with pytest.raises(ps.ShapeError, match="size 9, past the module's bound of 8"):
        lifted.refine({"n": 9})


def test_a_shape_that_depends_on_data_is_refused_with_its_line():
    body = """%y = stablehlo.dynamic_iota %x, dim = 0 : (tensor<1xi32>) -> tensor<?xi32>
        loc("model.py":12:3)"""
    with pytest.raises(ps.RefinementError, match=r"dynamic_iota.*run-time data") as caught:
        lift_text(mlir_cases.module_text(body, "tensor<?xi32>", "tensor<1xi32>"), (1,))
    assert caught.value.location == "model.py:12"


def test_a_module_that_is_invalid_at_some_sizes_says_where():
    body = """%y = stablehlo.slice %x [0:4, 0:3] : (tensor<?x3xf32>) -> tensor<4x3xf32>
        loc("model.py":7:1)"""
    lifted = lift_text(mlir_cases.module_text(body, "tensor<4x3xf32>"), (var("n"), 3))
    assert_static(str(lifted.refine({"n": 4})))
    with pytest.raises(ps.RefinementError, match=r"(?s)stablehlo.slice.*model.py:7"):
        lifted.refine({"n": 3})


@pytest.mark.parametrize("name", [n for n in STOCK if re.fullmatch(r"slice\d+|reverse|diff", n)])
def test_slices_do_not_stay_gathers(name):
    text = ps.from_exported(export_case(name)).specialize(n=11, m=7).stablehlo()
    assert "gather" not in text and "iota" not in text


def test_a_regular_gather_that_leaves_its_bounds_still_clamps():
    def fn(x):
        numbers = lax.GatherDimensionNumbers((), (0,), (0,))
        return lax.gather(
            x, (2 * jnp.arange(x.shape[0] // 3 + 3))[:, None], numbers, (1,), mode="clip"
        )

    model = ps.from_exported(exported(fn, spec("n")))
    check(model, fn, [(floats(n),) for n in (2, 7, 40)], compiles=3)
    assert ["gather" in model.specialize(n=n).stablehlo() for n in (7, 40)] == [True, False]


def test_the_lifted_view():
    def fn(x):
        return x.reshape(-1, 384), x[:, : x.shape[1] // 2], jnp.concatenate([x, x])

    axes = ([ps.Dim("batch", max=8), "seq"],)
    lifted = ps.export(fn, floats(2, 3, 384), dynamic_axes=axes).lifted()
    assert "f32[batch*seq, 384]" in str(lifted)
    assert lifted.dimensions == ("batch", "seq")
    assert set(lifted.derived) == {"batch*seq", "2*batch", "floordiv(seq, 2)"}
    assert (lifted.bounds("2*batch"), lifted.bounds("batch*seq")) == ((2, 16), (1, None))
    assert lifted.multiple_of("4*batch*seq + 6*seq") == 2


def test_the_lifted_view_knows_declared_multiples():
    axes = ([ps.Dim("n", multiple_of=8, max=64)],)
    lifted = ps.export(lambda x: x.reshape(-1, 4), floats(8), dynamic_axes=axes).lifted()
    assert lifted.dimensions == ("n",)
    assert (lifted.multiple_of("n"), lifted.multiple_of("n // 4"), lifted.bounds("n")) == (
        8,
        2,
        (8, 64),
    )


def test_specialised_text_compiles_without_polyshape():
    model = ps.export(lambda x: jax.nn.softmax(x[::-1], 0), floats(2, 3), dynamic_axes=([0],))
    device, x = jax.devices()[0], floats(5, 3)
    options = jax.extend.backend.get_compile_options(1, 1)
    text = model.specialize(x_0=5).stablehlo()
    executable = device.client.compile_and_load(text, [device], options)
    assert_same(executable.execute([jnp.asarray(x)])[0], jax.nn.softmax(x[::-1], 0))


def test_upstream_refinement_is_never_called(monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("upstream's pass was called")

    monkeypatch.setattr("jax._src.interpreters.mlir.refine_polymorphic_shapes", refuse)
    fn = CASES["attention"].fn
    args = CASES["attention"].draw({"k": 2, "m": 3, "n": 5})
    model = ps.export(fn, *args, dynamic_axes=("k, n, ...", "k, m, ..."))
    assert_same(model.specialize(k=2, m=3, n=5)(*args), jax.jit(fn)(*args))
    assert_same(model(*args), jax.jit(fn)(*args))
    with pytest.raises(AssertionError, match="upstream"):
        jax.jit(export_case("attention").call)(*args)


def test_sizes_past_int32_are_refused_before_allocating():
    def fn(x, y):
        return jnp.outer(x, y).reshape(-1).sum()

    big = np.zeros(2**16, np.float32)
    artifact = jax.export.export(jax.jit(fn))(
        *jax.export.symbolic_args_specs((big, big), ("n", "m"))
    )
    axes = ("n", "m")
    for model in (
        ps.from_exported(artifact),
        ps.export(fn, big[:2], big[:2], dynamic_axes=axes),
        ps.jit(fn, dynamic_axes=axes),
    ):
        with pytest.raises(ps.ShapeError, match=r"m\*n.* 4294967296 .*int32"):
            model(big, big)
        assert model.stats.compiles == 0


def test_capabilities():
    found = ps.capabilities()
    assert found["cpu"]["available"] and found["cpu"]["dynamic_shapes"]
    assert {entry["dim_dtype"] for entry in found.values()} == {"int32"}
    assert found["tpu"]["available"] == (jax.default_backend() == "tpu")
