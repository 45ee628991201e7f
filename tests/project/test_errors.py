"""Errors read like those of `jax.jit`, and a limit is refused before the work."""

import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from polyshape.lowering import compat
from polyshape.runtime.calling.runner import Runner
from tests.harness import floats, run_python

AXES = {"dynamic_axes": {"x": {0: "n"}}}
ARGS = floats(3, 4), {"gain": floats(2)}


def inner(x, layer):
    return x @ layer["gain"]


def mismatched(x, layer):
    return inner(x, layer)


def branching(x, layer):
    return x.sum() if layer["gain"].sum() > 0 else x.mean()


WAYS = {
    "jit": lambda fn: ps.jit(fn, **AXES)(*ARGS),
    "grad": lambda fn: jax.grad(ps.jit(fn, **AXES), 1)(*ARGS),
    "vmap": lambda fn: jax.vmap(ps.jit(fn, **AXES), (0, None))(floats(2, 3, 4), ARGS[1]),
    "warmup": lambda fn: ps.jit(fn, buckets=[4], **AXES).warmup(*ARGS),
    "export": lambda fn: ps.export(fn, *ARGS, **AXES),
    "first call": lambda fn: ps.export(fn, **AXES)(*ARGS),
}


def raised(way, fn):
    """The function's own error, and all frames that Python would print."""
    with pytest.raises((TypeError, ps.ExportError)) as caught:
        WAYS[way](fn)
    chain = [error for error in (caught.value, caught.value.__cause__) if error is not None]
    return chain[-1], [f for error in chain for f in traceback.extract_tb(error.__traceback__)]


def ours(frames):
    return [frame.name for frame in frames if frame.filename.startswith(compat.PACKAGE_ROOT)]


@pytest.mark.parametrize("way", WAYS)
def test_the_users_frames_are_shown_and_not_ours(way):
    _, frames = raised(way, mismatched)
    assert {"mismatched", "inner"} <= {frame.name for frame in frames}
    assert ours(frames) == []


def test_jaxs_setting_shows_all_frames():
    jax.config.update("jax_traceback_filtering", "off")
    try:
        assert "decide" in ours(raised("jit", mismatched)[1])
    finally:
        jax.config.update("jax_traceback_filtering", "auto")


def test_a_bug_of_ours_keeps_its_frames(monkeypatch):
    monkeypatch.setattr(Runner, "check_types", None)
    assert "bind" in ours(raised("jit", inner)[1])


@pytest.mark.parametrize("way", WAYS)
def test_jax_names_the_function_and_the_argument(way):
    error, _ = raised(way, branching)
    assert f"the function branching at {__file__}" in str(error)
    assert "the argument layer.gain" in str(error)


def test_arguments_on_two_devices_are_named():
    x, y = (jax.device_put(floats(4), device) for device in jax.devices()[1:3])
    with pytest.raises(ValueError, match=r"argument x of .* argument other of"):
        ps.jit(lambda x, other: x + other.sum(), **AXES)(x, y)


def test_too_many_executables_are_refused_before_each_size_is_traced():
    traced = []

    def fn(x):
        traced.append(x.shape)
        return x * 2

    axes = {"x": {0: ps.Dim("n", max=5000)}}
    with pytest.raises(ps.SpecError, match="limit of 512 executables"):
        ps.jit(fn, dynamic_axes=axes, buckets=ps.buckets.exact()).warmup(jnp.ones(3))
    assert set(traced) == {(3,)}


@pytest.mark.long
def test_a_hit_in_jaxs_persistent_cache_is_a_load(tmp_path):
    script = """
import sys, jax, numpy as np, polyshape as ps
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x = np.ones(5, "float32")
for _ in range(2):
    jax.clear_caches()
    for make in ps.jit, ps.export:
        f = make(lambda x: x.var(), dynamic_axes=("n",))
        f(x)
        print(f.stats.compiles, f.stats.loads)
"""
    assert run_python("-c", script, tmp_path).split() == list("10100101")


def test_a_loop_in_python_is_refused_after_a_few_traces():
    traced = []

    def fn(x):
        traced.append(None)
        return sum(x[i] for i in range(len(x)))

    with pytest.raises(ps.ExportError, match="more than 256 different programs"):
        ps.export(fn, floats(3), dynamic_axes=([ps.Dim("n", max=300)],))
    assert len(traced) < 24


def test_strict_refuses_before_each_size_is_traced():
    traced = []

    def fn(x):
        traced.append(None)
        return x * np.arange(len(x))

    with pytest.raises(ps.ExportError, match="falls back to 'retraced'"):
        ps.export(fn, floats(3), dynamic_axes=([ps.Dim("n", max=2000)],), strict=True)
    assert len(traced) < 12


def test_a_bad_path_is_refused_before_the_compiles(tmp_path):
    model = ps.export(jnp.mean, floats(3), dynamic_axes=("n",), buckets=[4, 8])
    with pytest.raises(ps.ExportError, match="Cannot save"):
        model.save(tmp_path / "missing" / "m", precompile=True)
    assert model.stats.compiles == 0


def test_a_refusal_gives_the_condition_that_fails():
    model = ps.export(lambda x: x.reshape(-1, 16), floats(32), dynamic_axes=("n",))
    with pytest.raises(ps.ShapeError, match=r"Where mod\(-?n, 16\) != 0, it fails"):
        model(floats(24))
