"""A model notices when the code of a static argument would no longer read what it did at export."""

import os
import sys
import sysconfig
import types

import equinox as eqx
import jax
import numpy as np
import pytest

import polyshape as ps
from polyshape.inputs import reads
from polyshape.inputs.state import state_of
from polyshape.inputs.watch import Watch
from tests import golden
from tests.harness import assert_same, floats, run_python

X = floats(5)
PRELUDE = """
import contextvars, dataclasses, functools, logging, os, types
import equinox as eqx, jax, numpy as np
import settings
G = 2.0
def scale(v): return v * G
"""
# The code that defines `act`, and a line that changes its result.
CHANGES = {
    "global": ("act = scale", "G = 3.0"),
    "type": ("G = 2\ndef act(v): return v * isinstance(G, int)", "G = 2.0"),
    "helper": ("def act(v): return scale(v) + 1", "G = 3.0"),
    "other helper": ("def act(v): return scale(v)", "def scale(v): return v + G"),
    "inner code": ("def act(v): return sum(v * G for _ in range(2))", "G = 3.0"),
    "module": ("def act(v): return v * settings.GAIN", "settings.GAIN = 3.0"),
    "module's function": ("def act(v): return settings.scale(v)", "settings.GAIN = 3.0"),
    "computed name": ("def act(v): return v * getattr(settings, 'NEW', 2)", "settings.NEW = 3"),
    "globals": ("def act(v): return v * globals()['G']", "G = 3.0"),
    "import": ("def act(v):\n from settings import GAIN\n return v * GAIN", "settings.GAIN = 3."),
    "item": ("D = {'a': {'b': 2}}\ndef act(v): return v * D['a']['b']", "D['a']['b'] = 3"),
    "method of a dict": ("D = {}\ndef act(v): return v * D.get('a', 2)", "D['a'] = 3"),
    "array": ("A = np.ones(3, 'f')\ndef act(v): return v * A.sum()", "A[1] = 3"),
    "long array": ("A = np.ones(2000, 'f')\ndef act(v): return v * A.max()", "A[900] = 3"),
    "long JAX array": (
        "A = jax.device_put(np.ones(2000, 'f'))\ndef act(v): return v * np.asarray(A).max()",
        "A = jax.device_put(np.float32(np.arange(2000) == 900) + 1)",
    ),
    "namespace": ("N = types.SimpleNamespace(g=2)\ndef act(v): return v * N.g", "N.g = 3"),
    "class": ("class C: d = {'g': 2}\ndef act(v): return v * C.d['g']", "C.d['g'] = 3"),
    "class's default": ("class C: g = 2\nc = C()\ndef act(v): return v * c.g", "c.g = 3"),
    "other kind of holder": (
        "N = types.SimpleNamespace(g=2)\ndef act(v): return v * N.g",
        "N = type('C', (), {'g': 3})()",
    ),
    "wrapped layer": (
        "def layer(seed):\n"
        " return jax.vmap(eqx.nn.Linear('scalar', 'scalar', key=jax.random.key(seed)))\n"
        "f = layer(0)\ndef act(v): return f(v)",
        "f = layer(1)",
    ),
    "base class": (
        "class B: d = [{'g': 2}]\nclass C(B):\n def f(self, v): return v * self.d[0]['g']\n"
        "act = C().f",
        "B.d[0]['g'] = 3",
    ),
    "constructor": (
        "class C:\n def __init__(self): self.g = G\ndef act(v): return v * C().g",
        "G = 3.0",
    ),
    "property": (
        "class C:\n g = property(lambda self: G)\nc = C()\ndef act(v): return v * c.g",
        "G = 3.0",
    ),
    "object": ("class C:\n def __call__(s, v): return v * s.g\nact = C()\nact.g = 2", "act.g = 3"),
    "closure": (
        "def make(g):\n return lambda v: v * g\nact = make(2)",
        "act.__closure__[0].cell_contents = 3",
    ),
    "module in a closure": (
        "act = (lambda m: lambda v: v * m.GAIN)(settings)",
        "settings.GAIN = 3.0",
    ),
    "default": ("L = [2]\ndef act(v, gains=L): return v * gains[0]", "L[0] = 3"),
    "function as default": ("def act(v, *, f=scale): return f(v)", "G = 3.0"),
    "function's attribute": ("def act(v): return v * act.g\nact.g = 2", "act.g = 3"),
    "registry": ("R = [scale]\ndef act(v): return R[0](v)", "R[0] = lambda v: v + G"),
    "partial": ("act = functools.partial(lambda f, v: f(v), scale)", "G = 3.0"),
    "jit": ("act = jax.jit(scale)", "G = 3.0"),
    "vmap": ("act = jax.vmap(scale)", "G = 3.0"),
    "custom_jvp": ("act = jax.custom_jvp(scale)\nact.defjvps(lambda t, *_: t)", "G = 3.0"),
    "environment": (
        "def act(v): return v * int(os.environ.get('POLYSHAPE_TEST_GAIN'))",
        "os.environ['POLYSHAPE_TEST_GAIN'] = '3'",
    ),
    "context": (
        "V = contextvars.ContextVar('v', default=2)\ndef act(v): return v * V.get()",
        "V.set(3)",
    ),
    "composed": ("import library\nact = library.chain(scale, abs)", "G = 3.0"),
    "wrapped object": (
        "class C:\n def __call__(s, v): return v * s.g\nc = C()\nc.g = 2\nact = jax.vmap(c)",
        "c.g = 3",
    ),
    "patched": (
        "import library\ndef act(v): return library.scale(v)",
        "library.scale = lambda v: v + 1",
    ),
    "installed": ("import library\nact = library.scale", "library.GAIN = 3.0"),
}


@pytest.fixture
def module(monkeypatch):
    def make(name, code, folder="."):
        made = types.ModuleType(name)
        made.__file__ = os.path.join(folder, f"{name}.py")  # Only a name: nothing is written.
        monkeypatch.setitem(sys.modules, name, made)
        exec(code, vars(made))
        return made

    monkeypatch.setenv("POLYSHAPE_TEST_GAIN", "2")
    scale = "GAIN = 2.0\nOTHER = 1\ndef scale(v): return v * GAIN\n"
    scale += "def chain(*fs): return lambda v: fs[1](fs[0](v))"
    make("settings", scale), make("library", scale, sysconfig.get_path("purelib"))
    return lambda code: make("mine", PRELUDE + code)


def export(act):
    return ps.export(golden.activated, X, act, dynamic_axes={"x": "n"}, static_argnames="act")


@pytest.mark.parametrize("name", ["global", "object"])
def test_a_change_is_refused_by_live_and_loaded_models(module, name, reloaded):
    code, change = CHANGES[name]
    mine = module(code)
    expected, live = jax.jit(lambda x: mine.act(x))(X), export(mine.act)
    models = live, reloaded(live)
    for model in models * 2:
        assert_same(model(X, mine.act), expected)
    exec(change, vars(mine))
    assert not np.allclose(mine.act(X), expected)
    for model in models * 2:
        with pytest.raises(ps.ShapeError, match="static argument act"):
            model(X, mine.act)
        assert isinstance(model.map([(X, mine.act)], return_exceptions=True)[0], ps.ShapeError)
        assert model.stats.compiles == 1


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_shows_in_the_hashes_and_in_the_watch(module, name):
    code, change = CHANGES[name]
    mine, watch = module(code), Watch()
    before, state = reads.of_value(mine.act, watch), state_of(mine.act)
    expected = mine.act(X)
    assert not watch.is_stale()
    assert reads.of_value(mine.act, Watch()) == before
    assert state_of(mine.act) == state
    exec(change, vars(mine))
    assert name == "jit" or not np.allclose(mine.act(X), expected)
    assert watch.is_stale()
    assert reads.of_value(mine.act, Watch()).changed_since(before.own)
    assert state.watch.is_stale()
    assert state_of(mine.act) != state


@pytest.mark.parametrize("move", ["installed", "another Python"])
def test_code_is_compared_where_the_digest_goes_by_name(move, tmp_path, monkeypatch):
    def read(folder, op):
        path = tmp_path / folder / f"layers{ord(op)}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"GAIN = 2\ndef act(v):\n    return v {op} GAIN\n")
        made = types.ModuleType("layers")
        made.__file__ = str(path)
        monkeypatch.setitem(sys.modules, "layers", made)
        exec(compile(path.read_text(), path, "exec"), vars(made))
        return reads.of_value(made.act, Watch())

    before, folder = read("source", "*").own, "site-packages" if move == "installed" else "copy"
    if move == "another Python":
        monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399")
    assert not read(folder, "*").changed_since(before)
    (name,) = read(folder, "+").changed_since(before)
    assert "of act" in name


BOOKKEEPING = """
CALLS, SEEN, COUNTS, log = 0, [], {"calls": 0}, logging.getLogger("mine")
ARGS = types.SimpleNamespace(gain=2, out="a", calls=0)
@jax.named_scope("act")
def act(v):
    global CALLS
    CALLS += 1
    COUNTS["calls"] += 1
    ARGS.calls += 1
    SEEN.append(1)
    log.debug("called")
    return jax.nn.gelu(v) * ARGS.gain * settings.GAIN * G
"""


def test_what_the_code_does_not_read_may_change_and_a_value_may_come_back(module, reloaded):
    mine = module(BOOKKEEPING)
    live = export(mine.act)
    mine.G = 3.0  # A file records the export, and not the save.
    models = live, reloaded(live)
    for model in models:
        with pytest.raises(ps.ShapeError, match="act depends on G, which"):
            model(X, mine.act)
    exec("G, ARGS.out, settings.OTHER = float('2'), 'b', 2", vars(mine))
    for model in models * 2:
        assert_same(model(X, mine.act), jax.jit(lambda x: mine.act(x))(X))
        assert model.stats.compiles == 1


FILLING = {
    "global": "T = {}\ndef act(v): return v * T.setdefault(v.dtype.name, G)",
    "closure": "def make(t): return lambda v: v * t.setdefault('g', G)\nact = make({})",
    "counter": "def make(n):\n def act(v):\n  nonlocal n\n  n += 1\n  return v * G\n return act\n"
    "act = make(0)",
    "object": "class C:\n g = None\n def f(s, v):\n  s.g = s.g or G\n  return v * s.g\nact = C().f",
}


@pytest.mark.parametrize("static", [(), "act"])
@pytest.mark.parametrize("name", FILLING)
def test_what_the_export_itself_fills_is_no_change(module, name, static, reloaded):
    mine = module(FILLING[name])
    live = ps.export(golden.activated, X, mine.act, dynamic_axes={"x": "n"}, static_argnames=static)
    loaded = reloaded(live)
    ps.jit(mine.act)  # This leaves an attribute on the function.
    assert live.bind(X, mine.act) == loaded.bind(X, mine.act) == {"n": 5}
    mine = module(FILLING[name])  # As in a new process.
    assert loaded.bind(X, mine.act) == {"n": 5}
    mine.G = 3.0
    with pytest.raises(ps.ShapeError, match="depends on G"):
        loaded.bind(X, mine.act)


def test_a_loaded_model_checks_a_function_among_its_leaves_or_params(module, reloaded):
    def apply(layer, x):
        return layer(x)

    mine, options = module(""), {"dynamic_axes": {"x": "n"}}
    layer = eqx.nn.Lambda(mine.scale)
    model = reloaded(ps.export(apply, layer, X, **options))
    weighted = reloaded(ps.export(apply, X, params=layer, **options))
    uses = lambda: model(layer, X), lambda: weighted.with_params(layer)(X)
    for use in uses:
        assert_same(use(), jax.jit(mine.scale)(X))
    assert model.stats.compiles == weighted.stats.compiles == 1
    mine.G = 3.0
    for use in uses:
        with pytest.raises(ps.ShapeError, match="fn depends on G"):
            use()


SHIFT = 1.0


class Shifted(eqx.Module):
    layer: eqx.nn.Linear
    act: object = eqx.field(static=True)

    def __call__(self, x):
        return self.act(jax.vmap(self.layer)(x)) + SHIFT


@pytest.mark.parametrize(
    ("space", "name", "subject"),
    [(globals(), "SHIFT", "class of net"), (vars(golden), "GAIN", "static field of net")],
)
def test_the_methods_and_static_fields_of_an_argument(space, name, subject, monkeypatch, reloaded):
    net = Shifted(eqx.nn.Linear("scalar", 2, key=jax.random.key(0)), golden.scaled_by_gain)
    live = ps.export(lambda net, x: net(x), net, X, dynamic_axes={"x": "n"})
    models = live, reloaded(live)
    for model in models:
        assert_same(model(net, X), jax.jit(lambda x: net(x))(X))
    monkeypatch.setitem(space, name, 5.0)
    for model in models:
        with pytest.raises(ps.ShapeError, match=f"{subject} depends on {name}"):
            model(net, X)


def test_a_static_function_that_calls_another_model(module):
    mine = module("def act(v): return INNER(v)")
    mine.INNER = ps.export(lambda w, x: x * w, X, params=np.float32(2), dynamic_axes=("n",))
    model = export(mine.act)
    assert_same(model(X, mine.act), mine.INNER(X))
    assert_same(model(X, mine.act), 2 * X)
    mine.INNER = mine.INNER.with_params(np.float32(3))
    with pytest.raises(ps.ShapeError, match="depends on INNER"):
        model(X, mine.act)


def test_a_stored_file_is_checked_from_format_5_on(monkeypatch, reloaded):
    old, new = (reloaded(ps.load(golden.path_of("activated", v))) for v in (4, 5))
    monkeypatch.setattr(golden, "GAIN", 3.0)
    assert old.bind(X, golden.scaled_by_gain)
    with pytest.raises(ps.ShapeError, match="depends on GAIN"):
        new(X, golden.scaled_by_gain)


ELSEWHERE = """
import sys, jax, numpy as np, polyshape as ps, equinox as eqx, flax.linen as nn, optax
from flax import nnx
TABLE, NAMES = np.arange(3.0), {"a", "b", "c"}
class Linen(nn.Module):
    @nn.compact
    def __call__(self, x): return nn.gelu(x) * len(NAMES)
class Net(nnx.Module):
    def __init__(self): self.layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    def __call__(self, x): return self.layer(x[:, None])[:, 0]
MLP, NET = eqx.nn.MLP("scalar", "scalar", 2, 1, key=jax.random.key(0)), Net()
@ps.jit(dynamic_axes=("n",))
def inner(x): return x * TABLE.sum()
def act(x): return optax.huber_loss(Linen().apply({}, jax.vmap(MLP)(NET(inner(x)))))
def fn(x, act, linen, mlp, net): return act(linen.apply({}, jax.vmap(mlp)(net(x))))
args = np.ones(3, "f"), act, Linen(), MLP, Net()
if sys.argv[2] == "save":
    model = ps.export(fn, *args, dynamic_axes={"x": "n"}, static_argnums=(1, 2))
    model.save(sys.argv[1])
else:
    model = ps.load(sys.argv[1])
for _ in range(2):
    np.testing.assert_allclose(model(*args), fn(*args), rtol=1e-5)
"""


@pytest.mark.long
def test_another_process_accepts_the_same_code_with_libraries(tmp_path):
    for step in ("save", "load"):
        run_python("-c", ELSEWHERE, tmp_path / "m", step)
