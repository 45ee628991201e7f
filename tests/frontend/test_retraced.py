"""Code that needs a real `int`: traced at each size, and still compiled once per bucket."""

import gc
import math
import operator
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax import lax
from jaxlib.mlir import ir

import polyshape as ps
from polyshape import tables
from polyshape.compiler import explore
from polyshape.jitting import variants
from polyshape.lowering import backend, compat
from tests.artifact.test_artifact import rewrite
from tests.harness import assert_same, check, floats, strategies

N = ps.Dim("n", max=32)
CALLS = [(floats(n, 4),) for n in (19, 22, 27, 32)]


class Size(tuple):
    """As `torch.Size`."""

    def __new__(cls, sizes):
        return super().__new__(cls, map(int, sizes))


def rows(x):
    return operator.index(len(x))


def rope(x):
    angle = np.outer(np.arange(x.shape[0]), 100.0 ** -np.linspace(0, 1, 4))
    return x * np.cos(angle).astype("float32")


def zoom(x):
    return jax.image.resize(x, (int(x.shape[0] * 1.5), 4), "linear")


def in_control_flow(x):
    scale, table = math.sqrt(len(x)), np.linspace(0, 1, len(x), dtype="float32")

    def step(carry, row):
        return carry * scale / 8 + row + table.sum(), lax.cond(
            row[0] > 0, lambda: table, lambda: -table
        )

    return jax.jit(lambda x: lax.scan(step, jnp.zeros(4), x))(x)


def strided(x):
    x = x[None, : rows(x)]
    for width in (3, 4, 3):
        x = lax.conv_general_dilated(
            x, floats(width, 4, 4), (2,), "SAME", None, None, ("NWC", "WIO", "NWC")
        )
    return x


IDIOMS = {
    "root": lambda x: x.sum(0) / math.sqrt(x.shape[0]),
    "table": rope,
    "zoom": zoom,
    "top_share": lambda x: lax.top_k(x[:, 0], max(1, round(0.25 * x.shape[0])))[0].mean(),
    "torch_size": lambda x: x.reshape(Size(x.shape)[0] * 2, 2).mean(0),
    "hashed": lambda x: x * {(19, 4): 2.0, (27, 4): 3.0}.get(x.shape, 1.0),
    "no_formula": lambda x: jnp.ones(pow(len(x), 3, 13) + 2).cumsum() + x.mean(),
    "control_flow": in_control_flow,
    "strided": strided,
    "gradient": jax.grad(lambda x: jnp.sin(zoom(rope(x))).mean()),
    "random": lambda x: jax.random.normal(jax.random.key(0), (3, int(len(x) * 0.7))) + x.max(),
}


@pytest.mark.parametrize("name", IDIOMS)
@pytest.mark.long
def test_one_compile_per_bucket(name, reloaded):
    fn = IDIOMS[name]
    saved = reloaded(ps.export(fn, *CALLS[0], dynamic_axes=([N],)))
    for model in (saved, ps.jit(fn, dynamic_axes=([0],))):
        check(model, fn, CALLS * 2, compiles=1)
        assert set(strategies(model).values()) == {"retraced"}
    small = [(floats(n, 4),) for n in (1, 2, 3)]
    assert_same([saved(*call) for call in small], [jax.jit(fn)(*call) for call in small])


def test_each_skeleton_is_compiled_once(reloaded):
    def fn(x):
        return jnp.stack([x[i : i + 8].mean(0) for i in range(0, len(x), 8)])

    calls = [(floats(n, 4),) for n in (19, 22, 23, 27, 30, 31)]
    for model in (
        reloaded(ps.export(fn, *calls[0], dynamic_axes=([N],))),
        ps.jit(fn, dynamic_axes=([0],)),
    ):
        check(model, fn, calls, compiles=2)


@pytest.mark.parametrize("first", [19, 23])
def test_a_guess_is_never_trusted(first):
    """One size differs from all its neighbours: in a number, in a shape, or in its ops."""
    for fn in (
        lambda x: x.sum() * (3.0 if rows(x) == 23 else 2.0),
        lambda x: x[: 5 if rows(x) == 23 else len(x) - 2].sum(),
        lambda x: x.max() if rows(x) == 23 else x.sum(),
        lambda x: (x[: 1 if rows(x) == 23 else len(x)] + x).sum(),
    ):
        jitted, sizes = ps.jit(fn, dynamic_axes=([0],)), [first, *range(19, 26)]
        assert_same([jitted(floats(n, 4)) for n in sizes], [fn(floats(n, 4)) for n in sizes])
        assert jitted.stats.compiles <= 2


def per_row(params, x):
    table = np.linspace(-1, 1, x.shape[1], dtype="float32")[:, None]
    return jnp.tanh(jax.vmap(zoom)(x * table) @ params) / math.sqrt(x.shape[1])


W = floats(4, 2)
ROWS = [(floats(b, n, 4),) for b, n in [(3, 9), (4, 13), (3, 16)]]


def plain(x):
    return per_row(W, x)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("retraced") / "m"
    options = {"constraints": ["n >= 9", "2*n <= 33"], "buckets": {"b": [4]}, "params": W}
    ps.export(per_row, *ROWS[0], dynamic_axes=("b, n, 4",), **options).save(
        path, vjp=True, precompile=True, max_batch=4
    )
    return path


def test_other_dimensions_stay_symbolic_and_constraints_bound(mixed):
    model = ps.load(mixed, on_miss="error")
    assert strategies(model) == {"b": "padded", "n": "retraced"}
    check(model, plain, ROWS, compiles=0)
    assert model.output_shapes(b=2, n=13).shape == (2, 19, 2)
    with pytest.raises(ps.ShapeError, match="constraint"):
        model(floats(1, 17, 4))
    jitted = ps.jit(plain, dynamic_axes=("b, n, 4",))
    check(jitted, plain, ROWS, compiles=1)
    assert strategies(jitted) == strategies(model)


def test_map_padded_and_other_buckets(mixed):
    model, expected = ps.load(mixed, on_miss="error"), [jax.jit(plain)(*call) for call in ROWS]
    assert_same(model.map(ROWS, max_batch=4), expected)
    assert_same([np.asarray(model.padded(*call)) for call in ROWS], expected)
    assert_same(model(ps.Padded(floats(4, 16, 4), (3, 9, 4))), plain(floats(4, 16, 4)[:3, :9]))
    assert model.stats.compiles == 0
    check(ps.load(mixed, buckets={"n": [13, 16]}, promote=False), plain, ROWS[:2], compiles=1)


def test_gradients_and_composition(mixed):
    def gradients(f):
        return [jax.grad(lambda x: jnp.sin(f(x)).sum())(*call) for call in ROWS]

    model = ps.load(mixed, promote=False)
    assert_same(gradients(model), gradients(jax.jit(plain)))
    assert model.stats.compiles == 1
    assert_same(jax.jit(model)(*ROWS[1]), plain(*ROWS[1]))
    with pytest.warns(ps.FallbackWarning, match="retraced dimension"):
        assert_same(
            ps.jit(lambda x: 2 * model(x), dynamic_axes=({1: "n"},))(*ROWS[1]), 2 * plain(*ROWS[1])
        )


def test_static_stablehlo(mixed):
    (x,), exact = ROWS[1], ps.load(mixed).specialize(b=4, n=13)
    expected = plain(x)
    with compat.ir_context():
        module = backend.bytecode(ir.Module.parse(exact.stablehlo()))
    run = jax.jit(lambda *inputs: backend.call(lambda _: module, inputs, [expected])[0])
    assert_same([exact(x), run(*exact.weights, x)], [expected] * 2)


def test_a_wrong_table_is_refused(mixed, tmp_path):
    def change(entries, metadata, manifest):
        manifest["methods"]["main"]["model"]["variants"][0]["lookup"]["fillings"][0][2].append(1)

    (tmp_path / "m").write_bytes(mixed.read_bytes())
    rewrite(tmp_path / "m", change)
    with pytest.raises(ps.ArtifactError, match="malformed"):
        ps.load(tmp_path / "m")


def test_corners_of_one_array_are_stored_once(tmp_path):
    ps.export(rope, *CALLS[0], dynamic_axes=([N],)).save(tmp_path / "m")
    entries = safetensors.numpy.load_file(tmp_path / "m")
    assert [v.nbytes for k, v in entries.items() if k.startswith("tables")] == [32 * 4 * 4]


def test_without_bounds_the_error_gives_the_dim_to_paste():
    with pytest.raises(ps.ExportError, match=r'ps\.Dim\("n", max=128\)') as caught:
        ps.export(rope, *CALLS[0], dynamic_axes=("n, 4",))
    check(ps.export(rope, *CALLS[0], **caught.value.suggestion.options), rope, CALLS, compiles=1)
    with pytest.raises(ps.ExportError, match="concrete size for n"):
        ps.export(jnp.sum, *CALLS[0], dynamic_axes=("n, 4",), trace="concrete")
    with pytest.raises(ps.SpecError, match="trace must be"):
        ps.jit(rope, trace="eager")


@pytest.mark.parametrize(
    ("limit", "fn", "message"),
    [
        ("MAX_TRACES", rope, "32 sizes; the limit is 8"),
        ("MAX_TABLE_BYTES", rope, "over 8 bytes"),
        ("MAX_SKELETONS", lambda x: sum(x), "more than 8 different programs"),
    ],
)
def test_limits(limit, fn, message, monkeypatch):
    monkeypatch.setattr(explore, limit, 8)
    with pytest.raises(ps.ExportError, match=message):
        ps.export(fn, *CALLS[0], dynamic_axes=([N],))


def test_what_differs_at_every_size_is_compiled_for_each(reloaded):
    def fn(x):
        return sum(x)

    with pytest.warns(ps.FallbackWarning, match="falls back to 'traced'"):
        model = reloaded(ps.export(fn, floats(2, 4), dynamic_axes=([ps.Dim("n", max=4)],)))
    check(model, fn, [(floats(n, 4),) for n in (3, 4)], compiles=2)


def test_concrete_traces_see_ints_and_an_unpatched_jax(reloaded):
    def state():
        return (
            len,
            jnp.searchsorted,
            lax.scan,
            dict(vars(compat.DimExpr)),
            dict(vars(jax.core.Tracer)),
        )

    def fn(x):
        seen.append((*(size.__class__ for size in x.shape), state()))
        return x - x.mean(0)

    seen, axes = [], ([N, ps.Dim("m", min=3, max=4)],)
    saved = reloaded(ps.export(fn, *CALLS[0], dynamic_axes=axes, trace="concrete", strict=True))
    for model in (saved, ps.jit(fn, dynamic_axes=axes, trace="concrete")):
        check(model, fn, [*CALLS, (floats(20, 3),)], compiles=1)
    assert len(seen) > 64 and all(entry == (int, int, state()) for entry in seen)


@pytest.mark.long
def test_with_a_data_dependent_size(reloaded):
    def fn(x):
        return ps.ops.compress(x[:, 0] > 0, rope(x))

    for trace in ("auto", "concrete"):
        options = {"dynamic_axes": ([ps.Dim("n", min=17, max=32)],), "trace": trace}
        for model in (reloaded(ps.export(fn, *CALLS[0], **options)), ps.jit(fn, **options)):
            assert_same([model(*call) for call in CALLS], [fn(*call) for call in CALLS])
            assert model.stats.compiles == 1


def test_a_buffer_that_the_function_reuses():
    scratch = np.zeros(4, np.float32)

    def fn(x):
        scratch[:] = rows(x)
        return x + scratch

    jitted = ps.jit(fn, dynamic_axes=([0],))
    for (x,) in CALLS * 2:
        assert_same(jitted(x), x + len(x))
    assert jitted.stats.compiles == 1


def test_a_constant_that_is_one_object_at_some_sizes_and_two_at_others(reloaded):
    table = floats(32, 4)

    def fn(x):
        first, second = (table if rows(x) == 32 else table[: rows(x)] for _ in range(2))
        return jnp.sin(x * first) + second

    check(ps.jit(fn, dynamic_axes=([N],)), fn, CALLS, 1)
    check(reloaded(ps.export(fn, *CALLS[0], dynamic_axes=([N],))), fn, CALLS, 1)


def test_each_size_calls_the_closures_of_its_own_trace():
    logged = []

    def shifted(x, by):
        return jax.pure_callback(lambda x: np.float32(x * 2 + by), jax.typeof(x), x)

    def fn(x):
        n = rows(x)
        jax.debug.callback(lambda x: logged.append((n, len(x))), x)
        count = jax.experimental.io_callback(lambda: np.int32(n), jax.typeof(np.int32(0)))
        x = lax.cond(x[0, 0] < 9, lambda: shifted(shifted(x, n), -3 * n), lambda: x)
        return lax.fori_loop(0, 2, lambda _, x: shifted(x, n % 5), x), count

    calls = [*CALLS, CALLS[0]]
    check(ps.jit(fn, dynamic_axes=([N],)), fn, calls, 1)
    jax.effects_barrier()
    assert sorted(logged) == sorted(2 * [(len(x), len(x)) for (x,) in calls])


def test_a_check_in_a_retraced_function_gives_its_own_message():
    import equinox as eqx

    def fn(x):
        return eqx.error_if(x, x.max() > 9, f"one of {rows(x)} rows is large").mean(0)

    step = ps.jit(fn, dynamic_axes=([N],))
    check(step, fn, CALLS, 1)
    with pytest.raises(Exception, match="one of 25 rows is large"):
        step(floats(25, 4) + 10).block_until_ready()
    assert step.stats.compiles == 1


def test_tables_that_were_dropped_are_made_again(monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 100)
    check(ps.jit(rope, dynamic_axes=([0],)), rope, CALLS * 2, compiles=1)


def test_forgetting_the_traces_of_jnp_functions_costs_no_compile(monkeypatch):
    monkeypatch.setattr(variants, "_TRACES_KEPT_BY_JAX", 1)
    traced = []

    @jax.jit
    def own(y):
        traced.append(y.shape)
        return jax.nn.relu(y)

    jitted = ps.jit(lambda x: (x * np.arange(len(x))).sum() + own(np.ones(2)), dynamic_axes=([0],))
    for n in range(20, 28):
        assert_same(jitted(np.ones(n, np.float32)), np.full(2, n * (n - 1) // 2 + 1, np.float32))
    assert jitted.stats.compiles == 1 and traced == [(2,)]


@pytest.mark.large
def test_memory_stays_bounded_over_ten_thousand_sizes():
    jitted, held = ps.jit(lambda x: (x * np.arange(len(x))).sum(), dynamic_axes=([0],)), []
    for n in range(20_000, 32_288):
        assert jitted(np.ones(n, np.int32)) == n * (n - 1) // 2
        if n % 4096 == 20_000 % 4096 - 1:
            gc.collect()
            held.append((sys.getallocatedblocks(), sum(x.nbytes for x in jax.live_arrays())))
    assert held[2][0] < 1.05 * held[1][0] and held[2][1] < 2 * tables.MAX_BYTES
    assert jitted.stats.compiles == 1
