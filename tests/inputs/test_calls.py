"""A call that differs from the export's gives `jax.jit`'s answer or an error, and nothing else."""

import collections
import contextlib
import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.example_libraries import optimizers

import polyshape as ps
from tests.harness import assert_same, check, floats

AXES = {"x": {0: "n"}}
W = np.float32(3)


@pytest.fixture(params=["live", "loaded"])
def export(request, reloaded):
    def make(fn, *args, **options):
        model = ps.export(fn, *args, dynamic_axes=AXES, **options)
        return model if request.param == "live" else reloaded(model)

    return make


class Square(eqx.Module):
    w: jax.Array

    def __call__(self, x):
        return (self.w * x) ** 2


class Absolute(eqx.Module):
    w: jax.Array

    def __call__(self, x):
        return abs(self.w * x)


class Up(NamedTuple):
    w: jax.Array

    def __call__(self, x):
        return x + self.w


class Down(NamedTuple):
    w: jax.Array

    def __call__(self, x):
        return x - self.w


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    w: jax.Array
    by: object = dataclasses.field(metadata={"static": True})

    def __call__(self, x):
        return x * self.w + np.asarray(self.by).itemsize + jnp.asarray(7).astype(type(self.by)) / 2


def apply(layer, x):
    return layer(x)


def cool(x, temperature=2.0, bias=None):
    return (x if temperature is None else x / temperature) + (0 if bias is None else 1 + len(bias))


def test_none_and_empty_containers_are_part_of_the_signature(export):
    model, x = export(cool, floats(5)), floats(7)
    check(model, cool, [(x,)], compiles=1)
    assert_same(model(x, bias=None), cool(x))
    for name, value in [("temperature", None), ("bias", ()), ("bias", {}), ("bias", [None])]:
        with pytest.raises(ps.ShapeError, match=f"unexpected {name}"):
            model(x, **{name: value})
    without = export(cool, floats(5), None)
    check(without, cool, [(x, None)], compiles=1)
    for args in [(x,), (x, ())]:
        with pytest.raises(ps.ShapeError, match="temperature"):
            without(*args)


@pytest.mark.parametrize(("cls", "other"), [(Square, Absolute), (Up, Down), (Up, Square)])
def test_another_class_is_refused_but_a_plain_dict_stands_in(export, cls, other):
    model, x = export(apply, cls(W), floats(5)), floats(7)
    check(model, apply, [(cls(W + 1), x)], compiles=1)
    assert_same(model({"w": W}, x), cls(W)(x))
    with pytest.raises(ps.ShapeError, match=f"was .*{cls.__name__}.*has .*{other.__name__}"):
        model(other(W), x)


def test_the_order_of_an_ordered_dict_counts(export):
    def fn(pair, x):
        u, v = pair.values()
        return x * u - v

    forward, backward = (
        collections.OrderedDict(zip(k, (W, 2 * W), strict=True)) for k in ("ab", "ba")
    )
    for example in (dict(forward), forward):
        model = export(fn, example, floats(5))
        check(model, fn, [(example, floats(7))], compiles=1)
        with pytest.raises(ps.ShapeError, match="pair"):
            model(backward, floats(7))


def times(k):
    return lambda v: v * k


STATICS = [
    (lambda v: v * 2, lambda v: v**2),
    (lambda v, k=2: v * k, lambda v, k=3: v * k),
    (times(2), times(2.0)),
    (functools.partial(jnp.multiply, 2), functools.partial(jnp.multiply, 3)),
    ((1,), (1.0,)),
    ((1,), (True,)),
    (0.0, -0.0),
    (frozenset([1]), frozenset([1.0])),
]


def with_static(x, s):
    if callable(s):
        return s(x)
    return 1 / (x * next(iter(s if isinstance(s, tuple | frozenset) else [s]))), x * 1


@pytest.mark.parametrize(("first", "second"), STATICS)
@pytest.mark.long
def test_static_values_that_differ_are_told_apart(export, first, second):
    x = np.arange(1, 4, dtype=np.int32)
    model = export(with_static, x, first, static_argnames="s")
    jitted = ps.jit(with_static, dynamic_axes=AXES, static_argnames="s")
    for value in (first, second, first):
        expected = jax.jit(functools.partial(with_static, s=value))(x)
        assert_same(jitted(x, value), expected)
    assert_same(model(x, first), expected)
    with pytest.raises(ps.ShapeError, match="static argument s"):
        model(x, second)
    assert model.stats.compiles == 1


def test_a_32_bit_model_in_x64_mode_loses_nothing(export):
    x = np.arange(3)
    model = export(lambda x, k: x + k, x, 1)
    assert_same(model(x, 2), np.int32([2, 3, 4]))
    with jax.enable_x64():
        assert_same(model(x.astype(np.int32), 2), np.int32([2, 3, 4]))
        for args in [(x + 2**40, 1), (x.astype(np.int32), 2**40)]:
            with pytest.raises(ps.ShapeError, match="needs 64 bits"):
                model(*args)
            assert isinstance(model.map([args], return_exceptions=True)[0], ps.ShapeError)


@pytest.mark.parametrize(
    "setting",
    [
        functools.partial(jax.threefry_partitionable, False),
        functools.partial(jax.default_prng_impl, "rbg"),
    ],
)
def test_a_model_keeps_the_settings_of_its_export_and_jit_follows_the_call(export, setting):
    def fn(x):
        return x * jax.random.normal(jax.random.key(0), (3,)).sum()

    x, jitted = floats(3), ps.jit(fn, dynamic_axes=AXES)
    model, before = export(fn, x), jax.jit(fn)(x)
    assert_same(jitted(x), before)
    with setting():
        after = jax.jit(lambda x: fn(x))(x)
        assert_same((model(x), jitted(x)), (before, after))
    assert not np.allclose(before, after)


def test_a_tuple_subclass_with_its_own_flattening(export):
    init, update, _ = optimizers.momentum(0.1, 0.9)

    def fn(state, x):
        return update(0, {"w": x.mean()}, state)

    state = init({"w": jnp.zeros(())})
    model = export(fn, state, floats(5))
    check(model, fn, [(state, floats(7)), (fn(state, floats(3)), floats(6))], compiles=1)


def everything(x, layer, options, scale, s, extra=None):
    """Its result depends on every choice below."""
    y = layer(x) * scale + with_static(jnp.ones(2, jnp.int32), s)[0].sum()
    for i, value in enumerate(options.values() if hasattr(options, "values") else options):
        y = y * (i + 2) + (5 if value is None else value)
    kinds = {type(None): 0, tuple: 1, list: 2, dict: 3}
    small = jnp.ones(2, jnp.bfloat16) * scale
    return y + kinds.get(type(extra), 4), small, x.sum() * 2, jnp.asarray(1.0)


CHOICES = {
    "x": [floats(5), floats(7), floats(5).astype(np.float16), np.arange(5) + 2**33, jnp.ones(6)],
    "layer": [Up(W), Up(2 * W), Down(W), Square(W), Absolute(W), Scaled(W, 1), Scaled(W, 1.0)],
    "options": [
        {"a": W, "b": 2 * W},
        {"a": W, "b": None},
        {"a": W, "c": 2 * W},
        {"a": W},
        {},
        collections.OrderedDict(a=W, b=2 * W),
        collections.OrderedDict(b=2 * W, a=W),
        [W, 2 * W],
        [None, W, 2 * W],
    ],
    "scale": [2.0, 2, True, np.float32(2), np.float16(2), jnp.asarray(2.0), np.float64(2)],
    "s": [(1,), (1.0,), (2,), 0.0, -0.0, *STATICS[0], *STATICS[1]],
    "extra": [None, (), [], {}, (None,), W],
}


def per_call_jit(call):
    """A fresh function each time: JAX's own cache takes `(1,)` and `(1.0,)` to be the same."""
    rest = {name: value for name, value in call.items() if name != "s"}
    return jax.jit(functools.partial(everything, s=call["s"]))(**rest)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.long
def test_one_change_to_a_call_gives_jits_answer_or_an_error(seed, reloaded):
    rng = np.random.default_rng(seed)
    base = {name: values[rng.integers(len(values))] for name, values in CHOICES.items()}
    live = ps.export(everything, dynamic_axes=AXES, static_argnames="s", **base)
    jitted = ps.jit(everything, dynamic_axes=AXES, static_argnames="s")
    models, exported = (live, reloaded(live)), per_call_jit(base)
    changes = [{name: value} for name, values in CHOICES.items() for value in values]
    served = 0
    for i in (None, *rng.permutation(len(changes))[:16]):
        call = base if i is None else base | changes[i]
        expected = per_call_jit(call)
        assert_same(jitted(**call), expected)
        for model in models:
            with contextlib.suppress(ps.ShapeError):
                assert_same(model(**call), expected)
                served += 1
    assert served >= 2 and max(model.stats.compiles for model in models) == 1
    with jax.enable_x64():
        assert_same(jitted(**base), per_call_jit(base))
        for model in models:
            with contextlib.suppress(ps.ShapeError):
                assert_same(model(**base), exported)


@dataclasses.dataclass
class Memo:
    factor: float
    cache: dict = dataclasses.field(default_factory=dict)
    parent: object = None


class Plain:
    def __init__(self, factor):
        self.factor = factor


def test_a_static_value_fits_itself(export):
    def fn(x, s):
        if isinstance(s, Memo):
            s.cache["seen"] = [Memo(i, parent=s) for i in range(8)]
        return x * (next(iter(s.values())) if isinstance(s, dict) else getattr(s, "factor", 2))

    for value in ({"z": 2, "a": 3}, Memo(2.0), jax.tree_util.Partial(times, 2)):
        assert_same(export(fn, floats(2), value, static_argnums=1)(floats(3), value), 2 * floats(3))


def test_a_loaded_model_notices_that_a_static_object_has_changed(reloaded):
    setting = Plain(2.0)
    live = ps.export(
        lambda x, s: x * s.factor, floats(2), setting, dynamic_axes=AXES, static_argnums=1
    )
    setting.factor = 3.0
    model = reloaded(live)
    for _ in range(2):
        setting.factor = 2.0
        assert_same(model(floats(3), setting), 2 * floats(3))
        setting.factor = 3.0
        with pytest.raises(ps.ShapeError, match="static argument s"):
            model(floats(3), setting)


def test_a_class_is_itself_whatever_the_globals_hold(reloaded, monkeypatch):
    monkeypatch.setitem(globals(), "w", 1.0)
    model = reloaded(ps.export(apply, Square(W), floats(2), dynamic_axes=AXES))
    monkeypatch.setitem(globals(), "w", 2.0)
    check(model, apply, [(Square(W), floats(3))], compiles=1)


@pytest.mark.parametrize("kind", [float, np.float32, lambda k: [k]])
def test_classes_of_one_name_that_differ_in_a_constant(export, kind):
    def make(k):
        class Layer(Up):
            _K = kind(k)

            def __call__(self, x):
                return x * np.ravel(self._K)[0]

        return Layer(W)

    with pytest.raises(ps.ShapeError, match="other code"):
        export(apply, make(2), floats(2))(make(3), floats(3))


def test_a_wrappers_own_default_counts(export):
    @functools.wraps(cool)
    def wrapper(x, bias=(1, 2)):
        return cool(x, bias=bias)

    with pytest.raises(ps.ShapeError, match="unexpected bias"):
        export(wrapper, floats(2))(floats(3), bias=None)
    assert_same(export(jax.jit(cool), floats(2))(floats(3), bias=None), cool(floats(3)))
