"""Leaves that are no arrays: objects are refused, functions watched, and scalars traced."""

import dataclasses
import enum
import functools
import logging
import sys
import types
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from tests.harness import assert_same, check, floats

AXES = {"x": {0: "n"}}
KEY = jax.random.key(0)
GAIN = 2.0
LOGGER = logging.getLogger(__name__)


class Plain:
    def __init__(self):
        self.gain = 2.0

    def __call__(self, x):
        return x * self.gain

    def scale(self, x):
        return x * self.gain


@dataclasses.dataclass
class Open:
    gain: float = 2.0


@dataclasses.dataclass(frozen=True)
class Frozen:
    gain: Any = 2.0


class Holder(eqx.Module):
    held: Any


class Scale(eqx.Module):
    gain: Any

    def __call__(self, x):
        return x * self.gain


def apply(layer, x):
    return layer(x)


def first_gain(tree, x):
    return x * jax.tree.leaves(tree)[0].gain


def mostly_long(cases, quick=1):
    """`make test` runs the first few."""
    marks = [()] * quick + [pytest.mark.long] * len(cases)
    return [pytest.param(case, marks=mark) for case, mark in zip(cases, marks, strict=False)]


@pytest.fixture(params=mostly_long(["jit", "loaded", "live"]))
def wrap(request, reloaded):
    def make(fn, *example):
        if request.param == "jit":
            return ps.jit(fn, dynamic_axes=AXES, buckets=[8, 16])
        model = ps.export(fn, *example, dynamic_axes=AXES, buckets=[8, 16])
        return model if request.param == "live" else reloaded(model)

    return make


@pytest.mark.parametrize("place", [lambda s: s, lambda s: {"a": [s]}, Holder])
@pytest.mark.parametrize("make", [Plain, Open, lambda: types.SimpleNamespace(gain=2.0)])
def test_a_plain_object_as_argument_is_refused(make, place):
    tree, x, jitted = place(make()), floats(3), ps.jit(first_gain, dynamic_axes=AXES)
    with pytest.raises(TypeError):
        jax.jit(first_gain)(tree, x)
    for use in (
        lambda: jitted(tree, x),
        lambda: jitted.warmup(tree, x),
        lambda: jax.grad(lambda x: jitted(tree, x).sum())(x),
        lambda: jax.jit(lambda x: jitted(tree, x))(x),
        lambda: ps.export(first_gain, tree, x, dynamic_axes=AXES),
        lambda: ps.export(first_gain, x, dynamic_axes=AXES, params=tree),
    ):
        with pytest.raises(TypeError, match=r"(tree|params)\S* is a .* nor a pytree") as caught:
            use()
        assert isinstance(caught.value, ps.Error)
    assert jitted.stats.compiles == 0


def test_an_object_that_is_declared_static_is_taken():
    jitted = ps.jit(first_gain, dynamic_axes=AXES, static_argnames="tree")
    for settings in Plain(), Frozen():
        assert_same(jitted(settings, floats(3)), 2 * floats(3))
    assert jitted.stats.compiles == 1
    with pytest.raises(TypeError, match="static_argnames"):
        ps.jit(first_gain)(Frozen(), floats(3))


def test_leaves_that_cannot_change_are_taken(wrap):
    def fn(layer, x):
        name, mode, dtype, part, settings, act = layer.held
        return getattr(act(x[part]), name)().astype(dtype) * mode.value * settings.gain

    mode = enum.Enum("Mode", ["A", "B"]).B
    layer = Holder(("sum", mode, jnp.float16, slice(1, None), Frozen(), jax.nn.relu))
    model = wrap(fn, layer, floats(5))
    for n in 5, 7:
        assert_same(model(layer, floats(n)), jax.jit(functools.partial(fn, layer))(floats(n)))
    assert model.stats.compiles == 1


def reads_attribute(owner):
    return lambda v: v * owner.gain, functools.partial(setattr, owner, "gain")


def reads_item(owner):
    return lambda v: v * float(owner[0]), functools.partial(owner.__setitem__, 0)


def reads_cell():
    gain = 2.0

    def change(new):
        nonlocal gain
        gain = new

    return lambda v: v * gain, change


def reads_global():
    def helper(v):
        return v * GAIN

    globals()["GAIN"] = 2.0
    return lambda v: helper(v), functools.partial(globals().__setitem__, "GAIN")


def reads_module():
    module = types.ModuleType("settings")
    module.gain = 2.0
    return reads_attribute(module)


def is_bound():
    owner = Plain()
    return owner.scale, functools.partial(setattr, owner, "gain")


def is_partial():
    owner = Plain()
    return functools.partial(Plain.scale, owner), functools.partial(setattr, owner, "gain")


READERS = {
    "object": lambda: reads_attribute(Plain()),
    "namespace": lambda: reads_attribute(types.SimpleNamespace(gain=2.0)),
    "class": lambda: reads_attribute(type("Settings", (), {"gain": 2.0})),
    "list": lambda: reads_item([2.0]),
    "array": lambda: reads_item(np.float32([2])),
    "cell": reads_cell,
    "global": reads_global,
    "module": reads_module,
    "method": is_bound,
    "partial": is_partial,
}


@pytest.mark.parametrize("reader", mostly_long(READERS))
def test_a_function_among_the_leaves_is_never_stale(reader):
    act, change = READERS[reader]()
    layer, x = eqx.nn.Lambda(act), floats(3)
    jitted = ps.jit(apply, dynamic_axes=AXES)
    model = ps.export(apply, layer, x, dynamic_axes=AXES)
    weighted = ps.export(apply, x, dynamic_axes=AXES, params=layer)
    for gain in 2.0, 3.0, 2.0:
        change(gain)
        assert_same(jitted(layer, x), gain * x)
        assert_same(jax.jit(lambda x: jitted(layer, x))(x), gain * x)
        if gain == 2:
            assert_same(model(layer, x), gain * x)
            continue
        for use in lambda: model(layer, x), lambda: weighted.with_params(layer):
            with pytest.raises(ps.ShapeError, match="fn was"):
                use()
    assert (jitted.stats.compiles, model.stats.compiles) == (2, 1)


LIBRARY = """
G = 2.0
def scale(v): return v * G
class C:
    k = 1.0
    def __init__(self): self.h, self._p, self._d = 2.0, 1.0, {'g': 1.0}
    def m(self, v): return v * self.h * self._p * self._d['g'] * self.k
    def indirect(self, v): return self.helper(v)
    def helper(self, v): return scale(v)
c = C()
"""
# A function that doubles, and a line that makes it triple.
INSTALLED = {
    "attribute": ("lib.c.m", "lib.c.h = 3.0"),
    "global": ("lib.scale", "lib.G = 3.0"),
    "private attribute": ("lib.c.m", "lib.c._p = 1.5"),
    "private item": ("lib.c.m", "lib.c._d['g'] = 1.5"),
    "class attribute": ("lib.c.m", "lib.C.k = 1.5"),
    "other method": ("lib.c.indirect", "lib.G = 3.0"),
    "called function": ("lambda v: lib.scale(v)", "lib.G = 3.0"),
    "called method": ("lambda v: lib.c.m(v)", "lib.c.h = 3.0"),
}


@pytest.mark.parametrize("name", mostly_long(INSTALLED, quick=3))
def test_an_installed_function_is_never_stale(name, monkeypatch, reloaded):
    lib = types.ModuleType("some_library")
    lib.__file__ = "/env/site-packages/some_library.py"
    monkeypatch.setitem(sys.modules, lib.__name__, lib)
    exec(LIBRARY, vars(lib))
    (code, change), space, x = INSTALLED[name], {"lib": lib}, floats(3)
    act = eval(code, space)
    jitted = ps.jit(apply, dynamic_axes=AXES)
    live = ps.export(apply, act, x, dynamic_axes=AXES)
    models = live, reloaded(live)
    for model in (jitted, *models) * 2:
        assert_same(model(act, x), 2 * x)
    exec(change, space)
    assert_same(jitted(act, x), 3 * x)
    assert_same(jax.jit(lambda x: jitted(act, x))(x), 3 * x)
    assert jitted.stats.compiles == 2
    for model in models:
        with pytest.raises(ps.ShapeError, match="static argument layer"):
            model(act, x)


def test_a_list_in_a_frozen_setting_is_never_stale(reloaded):
    def fn(layer, x):
        return x * layer.held.gain[0]

    layer, x, jitted = Holder(Frozen([2.0])), floats(3), ps.jit(fn, dynamic_axes=AXES)
    live = ps.export(fn, layer, x, dynamic_axes=AXES)
    models = live, reloaded(live)
    for model in jitted, *models:
        assert_same(model(layer, x), 2 * x)
    layer.held.gain[0] = 3.0
    assert_same(jitted(layer, x), 3 * x)
    for model in models:
        with pytest.raises(ps.ShapeError, match=r"layer\.held"):
            model(layer, x)


def test_what_a_library_keeps_for_itself_is_no_change():
    inner = ps.jit(lambda v: jnp.tanh(v), dynamic_axes=("m",))

    def act(v):
        LOGGER.debug("Called")
        return inner(v)

    model = ps.export(apply, act, floats(3), dynamic_axes=AXES)
    act(floats(20))
    logging.getLogger(f"{__name__}.another")
    assert_same(model(act, floats(4)), np.tanh(floats(4)))
    assert model.stats.compiles == 1


@pytest.mark.parametrize(
    "values", mostly_long([[g + 0.5 for g in range(6)], [1, -2], [True, False]])
)
def test_a_scalar_leaf_of_a_module_is_traced(wrap, values):
    model = wrap(apply, Scale(values[0]), floats(5))
    check(model, apply, [(Scale(g), floats(5 + i % 3)) for i, g in enumerate(values)], compiles=1)


def test_a_traced_scalar_is_weak_and_comes_back_as_an_array(wrap):
    def fn(layer, x):
        grads = eqx.filter_grad(lambda layer: layer(x).sum().astype(jnp.float32))(layer)
        return eqx.apply_updates(layer, grads), layer(x)

    x = np.arange(5).astype(jnp.bfloat16)
    check(wrap(fn, Scale(0.5), x), fn, [(Scale(0.5), x), (Scale(1.5), x)], compiles=1)


def test_scalars_in_params_maps_and_comparisons(reloaded):
    model = reloaded(ps.export(apply, floats(5), dynamic_axes=AXES, params=Scale(0.5)))
    for gain in 0.5, 1.5:
        assert_same(model.with_params(Scale(gain))(floats(5)), floats(5) * gain)
    assert model.stats.compiles == 1

    def fn(layer, x):
        return layer, layer(x)

    model = ps.export(fn, Scale(0.5), floats(5), dynamic_axes=AXES)
    requests = [(Scale(gain), floats(5)) for gain in (1.5, 2.5)]
    assert_same(model.map(requests), [jax.jit(fn)(*r) for r in requests])
    assert model.stats.compiles == 2  # Ten rows are batches of 8 and 2.
    assert ps.compare(model, fn, [{"n": 3}], inputs=requests).ok


def test_scalars_under_transformations():
    def fn(layer, x):
        return layer(x).sum() * (2 if eqx.is_array(layer.gain) else 3)

    jitted, x = ps.jit(fn, dynamic_axes=AXES), floats(5)
    for gain in 0.5, 1.5, 2.5:
        assert_same(jax.grad(jitted, 1)(Scale(gain), x), jax.grad(jax.jit(fn), 1)(Scale(gain), x))
    assert jitted.stats.compiles == 2
    expected = jax.jit(fn)(Scale(0.5), x)
    assert_same(jax.jit(lambda x: jitted(Scale(0.5), x))(x), expected)
    with jax.debug_nans():
        assert_same(jitted(Scale(0.5), x), expected)


def test_an_entry_for_a_whole_module_skips_its_scalars():
    def fn(x):
        return x.held[0].sum() * x.held[1]

    calls = [(Holder((floats(n), n / 2)),) for n in (5, 6, 7)]
    check(ps.jit(fn, dynamic_axes=AXES), fn, calls, compiles=1)


def filtered(model, fn, calls, compiles):
    """For calls that `jax.jit` refuses."""
    for layer, x in calls:
        with pytest.raises((TypeError, IndexError, AssertionError, OverflowError)):
            jax.jit(fn)(layer, x)
        ours, theirs = model(layer, x), eqx.filter_jit(fn)(layer, x)
        assert_same(*(eqx.filter(y, eqx.is_array) for y in (ours, theirs)))
        assert eqx.tree_equal(*(eqx.filter(y, eqx.is_array, inverse=True) for y in (ours, theirs)))
    assert model.stats.compiles == compiles


def checks_type(layer, x):
    assert isinstance(layer.held, float)
    return x * layer.held


NEED_VALUES = {
    "branch": (lambda layer, x: x if layer.held else -x, True, False),
    "shape": (lambda layer, x: x.sum() * jnp.ones(layer.held), 2, 3),
    "numpy": (lambda layer, x: x / np.float32(np.sqrt(layer.held)), 2.0, 3.0),
    "zero": (lambda layer, x: 1 / (x * float(layer.held)), 0.0, -0.0),
    "type": (checks_type, 2.0, 3.0),
    "large": (lambda layer, x: x * (layer.held % 7), 2**40, 2**41),
}


@pytest.mark.parametrize("name", mostly_long(NEED_VALUES))
def test_a_scalar_whose_value_the_code_needs_is_static(name):
    fn, first, second = NEED_VALUES[name]
    x, jitted = floats(5), ps.jit(fn, dynamic_axes=AXES)
    for value in first, second, first:
        expected = jax.jit(functools.partial(fn, Holder(value)))(x)
        assert_same(jitted(Holder(value), x), expected)
    assert jitted.stats.compiles == 2
    assert_same(jax.jit(lambda x: jitted(Holder(first), x))(x), expected)
    model = ps.export(fn, Holder(first), x, dynamic_axes=AXES)
    filtered(model, fn, [(Holder(first), x)], compiles=1)
    with pytest.raises(ps.ShapeError, match=r"static argument layer\.held"):
        model(Holder(second), x)


def test_a_value_that_only_some_sizes_need(wrap):
    def fn(layer, x):
        return -x if x.shape[0] > 8 and layer.held else x

    model = wrap(fn, Holder(True), floats(5))
    for n in 5, 12, 13:
        assert_same(model(Holder(True), floats(n)), eqx.filter_jit(fn)(Holder(True), floats(n)))
    assert model.stats.compiles == 2


def test_an_error_of_the_functions_own_leaves_its_scalars_traced():
    def fn(layer, x):
        return layer(x) @ np.ones(3, np.float32)

    jitted = ps.jit(fn, dynamic_axes=AXES)
    with pytest.raises(TypeError, match="contracting dimensions"):
        jitted(Scale(0.5), floats(5, 2))
    check(jitted, fn, [(Scale(gain), floats(5, 3)) for gain in (0.5, 1.5)], compiles=1)


@pytest.mark.parametrize(
    "other",
    mostly_long([eqx.nn.Dropout(0.3), eqx.nn.Dropout(0.3, True), eqx.nn.Lambda(jax.nn.gelu)]),
)
def test_a_float_is_static_beside_what_must_be_static(other):
    def fn(layer, x):
        return layer[1](layer[0](x), key=KEY)

    calls = [((Scale(gain), other), floats(n)) for gain, n in [(0.5, 5), (1.5, 6), (0.5, 7)]]
    filtered(ps.jit(fn, dynamic_axes=AXES), fn, calls, compiles=2)


def test_a_float_that_is_asked_for_its_type_and_then_its_value(reloaded):
    class Gated(eqx.Module):
        g: float
        act: object

    def fn(m, x):
        return m.act(x) * (0 if isinstance(m.g, float) and m.g < 1 else m.g)

    calls = [(Gated(g, jnp.sin), floats(n)) for g, n in [(2.0, 5), (0.5, 6), (2.0, 7)]]
    filtered(ps.jit(fn, dynamic_axes=AXES), fn, calls, compiles=2)
    live = ps.export(fn, *calls[0], dynamic_axes=AXES)
    for model in live, reloaded(live):
        filtered(model, fn, calls[::2], compiles=1)
        with pytest.raises(ps.ShapeError, match=r"static argument m\.g"):
            model(*calls[1])


@pytest.mark.long
def test_dropout_follows_its_settings():
    def fn(layer, x):
        return layer(x, key=None if layer.inference or layer.p == 0 else KEY)

    layers = [eqx.nn.Dropout(*s) for s in [(0.3, False), (0.3, True), (0.0, False), (0.6, False)]]
    calls = [(layer, floats(n)) for layer in layers for n in (5, 7)]
    filtered(ps.jit(fn, dynamic_axes=AXES), fn, calls, compiles=3)


def trains(layer, x):
    grads = eqx.filter_grad(lambda layer: layer[1](layer[0](x)).sum())(layer)
    return eqx.apply_updates(layer, grads)[0](x)


@pytest.mark.parametrize(
    "fn",
    [
        trains,
        lambda layer, x: (layer, x),
        lambda layer, x: x * ((1 - layer[0].gain) * 1e9),
        lambda layer, x: layer[0](x) * (2 if isinstance(layer[0].gain, float) else 3),
    ],
)
def test_a_float_stays_static_where_tracing_it_would_change_filter_jits_answer(fn):
    layer = Scale(1 - 1e-9), eqx.nn.Lambda(jnp.tanh)
    for model in ps.jit(fn, dynamic_axes=AXES), ps.export(fn, dynamic_axes=AXES):
        filtered(model, fn, [(layer, floats(5)), (layer, floats(7))], compiles=1)
