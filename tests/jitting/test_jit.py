"""`ps.jit` as a stand-in for `jax.jit`."""

import gc
import logging
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import polyshape as ps
from tests.harness import assert_same, check, floats, line_of, strategies


def centre(x):
    return x - x.mean(0)


def test_decorator_with_static_keyword_and_none_arguments():
    def plain(x, mode, bias=None, *, scale=1):
        return getattr(x, mode)(0) * scale + (0 if bias is None else bias.sum())

    fn = ps.jit(dynamic_axes={"x": ["n"], "bias": ["n"]}, static_argnums=1, buckets=[8])(plain)
    reference = jax.jit(plain, static_argnums=1)
    for n in (3, 5):
        x = floats(n, 2)
        for args, kwargs in [
            ((x, "mean"), {}),
            ((x,), {"mode": "max", "scale": 2.5}),
            ((x, "mean", None), {}),
            ((x, "mean", floats(n)), {}),
        ]:
            result = fn(*args, **kwargs)
            assert isinstance(result, jax.Array)
            assert_same(result, reference(*args, **kwargs))
    # With and without `None`, it is the same program.
    assert (fn.stats.compiles, fn.stats.hits, fn.__name__) == (3, 5, "plain")


def test_dtypes_trees_and_weak_types_retrace():
    def fn(tree, scale):
        return jax.tree.map(lambda x: x.sum() * scale, tree)

    half = floats(3).astype(jnp.bfloat16)
    calls = [
        (floats(3), 2),
        (np.arange(3), 2),
        ({"a": floats(3)}, 2),
        (half, 2.0),
        (half, np.float32(2)),
    ]
    check(ps.jit(fn, dynamic_axes=(["n"],)), fn, calls * 2, compiles=4)  # The dict's is shared.


def test_results_keep_their_weak_type():
    def fn(x):
        return jnp.full(x.shape, 2.0), 1.0 * x.shape[0], x

    results = ps.jit(fn, dynamic_axes=("n",))(floats(3))
    assert (
        [r.weak_type for r in results]
        == [r.weak_type for r in jax.jit(fn)(floats(3))]
        == [True, True, False]
    )


def test_equal_static_values_of_different_types_are_apart():
    fn = ps.jit(lambda x, k: x * k, static_argnums=1)
    assert [fn(np.arange(3), k).dtype for k in (1, 1.0)] == [np.int32, np.float32]


def test_axes_are_found_from_the_calls():
    def fn(w, x, y):
        return ((x @ w - y) ** 2).mean()

    jitted = ps.jit(fn)
    check(
        jitted,
        fn,
        [(floats(5), floats(n, 5), floats(n)) for n in (5, 9, 10, 11, 16, 13)],
        compiles=2,
    )
    assert strategies(jitted) == {"x_0": "padded"}
    check(jitted, fn, [(floats(5), floats(n, 5), floats(1)) for n in (9, 10, 12)], compiles=1)


@pytest.mark.parametrize("keys", [("m²", "m³", "m_"), ("in", "max", "", "½ é\n"), (-1, 1.5, 2)])
def test_found_axes_get_names_whatever_the_keys(keys):
    def fn(table, **named):
        return [x.mean() for x in jax.tree.leaves((table, named))]

    jitted = ps.jit(fn)
    for n in (9, 10, 11):
        table = {key: floats(n + i) for i, key in enumerate(keys)}
        named = {"1st": floats(n + 5)}
        assert_same(jitted(table, **named), jax.jit(fn)(table, **named))
    assert list(strategies(jitted).values()) == ["padded"] * (len(keys) + 1)
    assert jitted.stats.compiles == 2


def test_static_state_stays_on_the_device_and_can_be_donated(monkeypatch):
    def step(state, x):
        return {"w": state["w"] + x.mean(0), "key": jax.random.split(state["key"])[0]}

    def fresh():
        return {"w": jnp.zeros(4), "key": jax.random.key(0)}

    jitted = ps.jit(step, dynamic_axes={"x": [0]}, donate_argnames="state")
    monkeypatch.setattr("polyshape.bucketing.host.crop", None)
    state, expected = fresh(), fresh()
    for n in (5, 6, 7):
        old, state, expected = state, jitted(state, floats(n, 4)), step(expected, floats(n, 4))
        assert old["w"].is_deleted()
    assert_same(state, expected)
    assert jitted.stats.compiles == 1


def test_callbacks_never_see_padding(capsys):
    seen = []

    def fn(x):
        jax.debug.print("x={} n={n}", x, n=x.shape[0], ordered=True)
        jax.debug.callback(lambda v: seen.append(np.asarray(v)), x)
        jax.lax.map(lambda v: jax.debug.callback(seen.append, v, ordered=True), x)
        y = jax.pure_callback(
            lambda v: np.asarray(v)[::-1] - np.mean(v), jax.ShapeDtypeStruct(x.shape, x.dtype), x
        )
        return y + io_callback(
            lambda v: np.int32(len(v)), jax.ShapeDtypeStruct((), np.int32), x, ordered=True
        )

    def effects(f):
        seen.clear()
        results = [f(np.arange(n, dtype=np.float32)) for n in (5, 7)]
        jax.effects_barrier()
        return results, sorted(str(np.asarray(v)) for v in seen), capsys.readouterr().out

    jitted = ps.jit(fn, dynamic_axes=("n",))
    ours, theirs = effects(jitted), effects(jax.jit(fn))
    assert_same(ours[0], theirs[0])
    assert ours[1:] == theirs[1:] and "n=7" in ours[2]
    assert jitted.stats.compiles == 1


def test_methods_and_lowering():
    class Scaler:
        factor = 3

        @ps.jit(static_argnums=0, dynamic_axes={"x": [0]})
        def apply(self, x):
            return centre(x) * self.factor

    assert_same(Scaler().apply(floats(3)), centre(floats(3)) * 3)
    assert "tensor<3xf32>" in ps.jit(centre).lower(floats(3)).as_text()


def test_only_the_dimension_that_needs_it_is_retraced():
    def fn(x):
        return sum(x[i].mean() * i for i in range(len(x)))

    jitted = ps.jit(fn, dynamic_axes=("n, m",))
    with pytest.warns(ps.FallbackWarning, match="'n' falls back to 'traced'") as seen:
        check(jitted, fn, [(floats(n, m),) for n in (2, 3) for m in (5, 6, 7)], compiles=2)
    assert len(seen) == 1 and strategies(jitted) == {"n": "traced", "m": "padded"}
    assert jitted.explain().dims["n"].location == line_of(fn, "len")
    with pytest.raises(ps.ExportError, match="falls back"):
        ps.jit(fn, dynamic_axes=("n, m",), strict=True)(floats(2, 2))


def test_each_compile_is_logged_with_its_reason(caplog):
    def fn(x):
        return x if x.shape[0] > 9 else -x

    jitted = ps.jit(fn, dynamic_axes=("n",))
    with caplog.at_level(logging.INFO, "polyshape"):
        for x in (floats(3), floats(4), floats(5), floats(12), np.arange(3)):
            jitted(x)
    reasons = [
        "first call",
        "new bucket, n=8",
        f"guard n <= 9 ({line_of(fn, 'if')})",
        "was float32[n] and is now int32[n]",
    ]
    assert len(caplog.messages) == jitted.stats.compiles == 4
    assert all(reason in message for reason, message in zip(reasons, caplog.messages, strict=True))


def test_configuration_is_part_of_the_key():
    jitted, x = ps.jit(lambda x: x.sum() + jnp.arange(2.0), dynamic_axes=("n",)), floats(3)
    with jax.enable_x64():
        assert (
            jitted(x).dtype == jax.jit(lambda x: x.sum() + jnp.arange(2.0))(x).dtype == np.float64
        )
    assert jitted(x).dtype == np.float32


def test_shardings_and_committed_devices():
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "d"), jax.P("d"))
    jitted = ps.jit(
        lambda w, x: w * x.mean(),
        dynamic_axes={"x": [0]},
        in_shardings=(rows, rows),
        out_shardings=rows,
    )
    for n in (6, 8):
        result = jitted(floats(4), floats(n))
        assert_same(result, floats(4) * floats(n).mean())
        assert result.sharding == rows
    assert jitted.stats.compiles == 1
    sharded = ps.jit(centre, dynamic_axes=([0],), out_shardings=rows)(floats(6))
    assert sharded.sharding == rows
    second = jax.device_put(floats(3), jax.devices()[1])
    assert ps.jit(centre, dynamic_axes=([0],))(second).devices() == second.devices()


def test_references_are_updated():
    def add(total, x):
        total[...] += x.sum()

    total = jax.new_ref(jnp.zeros(()))
    ps.jit(add, dynamic_axes={"x": [0]})(total, floats(3))
    assert_same(total[...], floats(3).sum())


def test_bad_input():
    with pytest.raises(ps.SpecError, match="has the option 'bucket'"):
        ps.jit(centre, bucket=[4])
    with pytest.raises(ps.SpecError, match="k must be hashable"):
        ps.jit(lambda x, k: x, static_argnames="k")(floats(2), [1])
    with pytest.raises(ps.ShapeError, match="One name is one size"):
        ps.jit(jnp.add, dynamic_axes=("n", "n"))(floats(2), floats(3))
    with pytest.raises(ps.ShapeError, match="at most 4"):
        ps.jit(centre, dynamic_axes=([ps.Dim("n", max=4)],))(floats(5))


def test_compiles_are_counted_on_every_device():
    calls = [(jax.device_put(floats(n), device),) for device in jax.devices()[:2] for n in (3, 4)]
    check(ps.jit(centre, dynamic_axes=([0],)), centre, calls, compiles=2)


def test_executables_are_shared_by_what_they_compute():
    def fn(x, note, factor):
        return centre(x) * factor

    jitted = ps.jit(fn, dynamic_axes=([0],), static_argnames=("note", "factor"))
    calls = [("a", 0.0), ("b", 0.0), ("a", -0.0), ("a", 2.0), ("c", 2.0)]
    for note, factor in calls:
        ours, theirs = jitted(floats(3), note, factor), fn(floats(3), note, factor)
        assert_same((ours, np.signbit(ours)), (theirs, np.signbit(theirs)))
    assert jitted.stats.compiles == 3


def test_jax_clears_its_caches_too():
    scale = [1.0]
    jitted = ps.jit(lambda x: x * scale[0], dynamic_axes=([0],))
    jitted(floats(3))
    scale[0] = 2.0
    assert_same(jitted(floats(3)), floats(3))
    jax.clear_caches()
    assert_same(jitted(floats(3)), 2 * floats(3))
    assert jitted.stats.compiles == 2


@pytest.mark.parametrize("shape", [(), (3,), (2000,)])
@pytest.mark.parametrize("nested", [False, True])
def test_a_closed_over_array_that_changes_never_gives_a_mix(shape, nested):
    table = np.ones(shape, np.float32)

    def fn(x):
        total = (
            jax.lax.cond(True, lambda: jnp.sum(table), lambda: 0.0) if nested else jnp.sum(table)
        )
        return x * table.sum() + total

    jitted, before = ps.jit(fn, dynamic_axes=([0],)), np.asarray(fn(floats(5)))
    jitted(floats(5))
    table[...] = 5
    assert_same(jitted(floats(20)), jax.jit(fn)(floats(20)))
    assert_same(jitted(floats(5)), before)
    assert jitted.stats.compiles == 2


def test_a_function_that_is_dropped_is_freed():
    jitted = ps.jit(lambda x: centre(x), dynamic_axes=([0],))
    jitted(floats(3))
    cache = weakref.ref(jitted._dispatcher._cache)
    del jitted
    gc.collect()
    assert cache() is None
