"""A symbolic trace is used only where the trace at real ints agrees with it."""

import dataclasses
import functools
import os
import sysconfig
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.lax import fori_loop

import polyshape as ps
from polyshape.bucketing import survey
from tests.harness import assert_same, check, floats, line_of, strategies

BOUNDED = {"dynamic_axes": ([ps.Dim("n", max=32)],), "buckets": [32]}
UNBOUNDED = {"dynamic_axes": ("n",), "buckets": ps.buckets.linear(32)}
is_symbolic = jax.export.is_symbolic_dim


def installed(source):
    """The function `fn` of a module that passes for an installed library's."""
    module = types.ModuleType("scaling")
    module.__file__ = os.path.join(sysconfig.get_path("purelib"), "scaling.py")
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module.fn


def test_real_ints_come_first_and_last():
    for make in (
        lambda f: ps.jit(f, **UNBOUNDED)(floats(5)),
        lambda f: ps.export(f, floats(5), **UNBOUNDED),
    ):
        seen = []

        def fn(x, seen=seen):
            seen.append("symbolic" if is_symbolic(len(x)) else len(x))
            return x.mean()

        make(fn)
        assert seen[0] == seen[-1] == 5 and "symbolic" in seen


def test_a_new_shape_in_a_ready_bucket_runs_no_python_and_a_new_bucket_runs_it_once():
    seen = []
    jitted = ps.jit(lambda x: seen.append(len(x)) or x.mean(), dynamic_axes=("n",), buckets=[8, 16])
    jitted(floats(5))
    seen.clear()
    check(jitted, jnp.mean, [(floats(n),) for n in (6, 8, 12, 13)], compiles=1)
    assert seen == [12]


scale_if_int = installed("def fn(x):\n n = x.shape[0]\n return x / n if type(n) is int else x")
halve_if_long = installed(
    "def fn(x):\n n = len(x)\n return x / (2 if type(n) is int and n > 21 else 1)"
)
DIFFERENT = {
    "frames": lambda x: x[(np.linspace(0, 1, 8) * (len(x) - 1)).astype(int)],
    "numpy_scalar": lambda x: x[(np.float32(0.35) * len(x)).astype(int)],
    "numpy_quotient": lambda x: x * jnp.floor(len(x) / np.float32(0.3)),
    "numpy_array": lambda x: x + (np.array([1000003]) * len(x) * 4099 % 97)[0],
    "type_in_a_library": lambda x: scale_if_int(x),
    "asks_jax": lambda x: x if is_symbolic(len(x)) else 2 * x,
    "rare_in_a_library": lambda x: halve_if_long(x),
    "asks_us": lambda x: x + ps.ops.is_dynamic(x),
    "in_a_loop": lambda x: lax.scan(lambda c, r: (c + r * is_symbolic(len(x)), c), 0.0, x),
    "in_a_branch": lambda x: lax.cond(x[0] > -9, lambda: x * is_symbolic(len(x)), lambda: x),
    "wiring": lambda x: (jnp.sin(x), jnp.cos(x))[:: 1 if is_symbolic(len(x)) else -1],
    "parameter": lambda x: jnp.cumsum(x) if is_symbolic(len(x)) else lax.cumsum(x, reverse=True),
    "order": lambda x: x if is_symbolic(len(x)) else x[::-1],
    "large_constant": lambda x: x[0] * np.arange(5000, dtype="float32") ** is_symbolic(len(x)),
    "weak_type": lambda x: jnp.asarray(np.prod(x.shape)),
    "structure": lambda x: {"symbolic" if is_symbolic(len(x)) else "int": x},
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_what_differs_is_retraced(name, reloaded):
    fn, calls = DIFFERENT[name], [(floats(n),) for n in (8, 15, 20, 22, 29)]
    for model in (ps.jit(fn, **BOUNDED), reloaded(ps.export(fn, *calls[0], **BOUNDED))):
        check(model, fn, calls, compiles=1)
        assert strategies(model) == {"n": "retraced"}
    with pytest.raises(ps.ExportError, match="concrete size for n"):
        ps.export(fn, *calls[0], **UNBOUNDED)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * (not is_symbolic(len(x)) and len(x) % 11 == 0),
        lambda x: x * int(np.asarray(len(x)).dtype.kind == "i" and len(x) == 22),
    ],
)
def test_code_that_compares_only_ints_is_right_at_a_rare_size(fn):
    calls = [(floats(n),) for n in (8, 15, 22)]
    check(ps.export(fn, *calls[0], **BOUNDED), fn, calls, compiles=1)
    check(ps.jit(fn, **BOUNDED), fn, calls, compiles=2)  # The first template has no hole for it.


def test_explain_says_what_differed_and_only_the_guilty_dimension_is_retraced():
    def fn(x):
        y = x.sum(1)
        return y * 3 if is_symbolic(x.shape[1]) else y / 3

    jitted = ps.jit(fn, dynamic_axes=("n, m",), buckets=[8])
    check(jitted, fn, [(floats(5, 7),), (floats(6, 4),)], compiles=1)
    assert strategies(jitted) == {"n": "padded", "m": "retraced"}
    report = jitted.explain().dims["m"]
    assert "at n=5, m=7, symbolic sizes give `mul` in place of `div`" in report.reason
    assert report.location == line_of(fn, "y * 3")


def test_a_difference_at_larger_sizes_shows_at_their_compile_and_in_an_export():
    def fn(x):
        return -x if not is_symbolic(len(x)) and len(x) > 16 else x

    calls = [(floats(n),) for n in (5, 6, 20, 21)]
    check(ps.jit(fn, dynamic_axes=("n",), buckets=[16, 32]), fn, calls, compiles=2)
    check(ps.export(fn, *calls[0], **BOUNDED), fn, calls, compiles=2)


def test_an_export_tries_equal_sizes():
    def fn(x, y):
        return x.sum() * (2 if len(x) is len(y) else 1) + y.sum()

    axes = ([ps.Dim("n", max=8)], [ps.Dim("m", max=8)])
    model = ps.export(fn, floats(3), floats(4), dynamic_axes=axes, buckets=[8])
    check(model, fn, [(floats(3), floats(m)) for m in (2, 3, 4)], compiles=1)


def test_a_closure_that_has_changed_is_seen_at_the_next_compile():
    gain = [2.0]
    jitted = ps.jit(lambda x: x * gain[0], dynamic_axes=("n",), buckets=[8, 16])
    assert_same(jitted(floats(5)), 2 * floats(5))
    gain[0] = 3.0
    assert_same([jitted(floats(12)), jitted(floats(5))], [3 * floats(12), 2 * floats(5)])
    assert strategies(jitted) == {"n": "padded"}


def attention(x):
    scores = jax.nn.log_softmax(jnp.einsum("bik,bjk->bij", x, x) + x @ x.mT)
    return jnp.take_along_axis(scores, jnp.argmax(x, 2, keepdims=True) * 0, 2).sum() + x.var()


SAME = {
    "attention": attention,
    "gradient": jax.grad(attention),
    "size_on_the_left": lambda x: (x > len(x) / 4, x.shape[1] - 1 > x, len(x) == x),
    "three_operands": lambda x: jnp.einsum("bik,bjk,bjl->bil", x, x, x),
    "resize": lambda x: jax.image.resize(x, (len(x), 2 * x.shape[1], 3), "linear"),
    "roll": lambda x: jnp.fft.fftshift(x) + jnp.roll(x, 3, 1),
    "scan_of_pairs": lambda x: lax.associative_scan(jnp.maximum, x, axis=1),
    "loop_by_name": lambda x: fori_loop(0, x.shape[1], lambda i, c: c + x[:, i], x[:, 0]),
    "shape_as_data": lambda x: jnp.array(x.shape) * (np.arange(3) < x.shape[1]),
    "branch_gradient": jax.grad(lambda x: lax.cond(x.sum() > 0, jnp.mean, jnp.var, x)),
}


@pytest.mark.parametrize("name", SAME)
def test_what_jax_only_spells_otherwise_takes_one_compile(name):
    fn, calls = SAME[name], [(floats(*shape, 3),) for shape in [(1, 6), (3, 3), (2, 1), (1, 1)]]
    options = {"dynamic_axes": ("b, n, 3",), "buckets": ps.buckets.linear(8)}
    for model in (ps.jit(fn, **options), ps.export(fn, *calls[0], **options)):
        check(model, fn, calls, compiles=1, tolerance=1e-4)
        assert strategies(model) == {"b": "padded", "n": "padded"}


INDEXES = [np.s_[1:], np.s_[:-2, 0], np.s_[::2, 1::2], np.s_[::-1, None], np.s_[-1], np.s_[..., 6]]
INDEXES += [np.s_[6], np.s_[-7, ::-1], np.s_[2:5]]


@pytest.mark.parametrize("index", INDEXES, ids=str)
def test_indexing_gives_slices_as_with_ints(index):
    ops = set()

    def fn(x):
        jaxpr = jax.make_jaxpr(lambda y: y[index])(x)
        ops.update(eqn.primitive.name for eqn in survey.equations(jaxpr))
        return x[index], jax.grad(lambda y: jnp.sin(y[index]).sum())(x)

    jitted = ps.jit(fn, dynamic_axes=("n, 8",), buckets=[16])
    check(jitted, fn, [(floats(n, 8),) for n in (9, 1, 2, 6, 7)], compiles=1)
    assert "gather" not in ops and strategies(jitted) == {"n": "padded"}


@pytest.mark.parametrize(
    "fn", [lambda x: x[:: len(x) // 4 + 1], lambda x: jax.vmap(lambda r: r[5])(x.T)]
)
def test_indexing_that_is_a_gather_with_ints_stays_symbolic(fn):
    calls = [(floats(n, 2),) for n in (3, 4, 9, 12)]
    options = {"dynamic_axes": ("n, 2",), "buckets": ps.buckets.linear(16), "strict": True}
    check(ps.export(fn, *calls[0], **options), fn, calls, compiles=2)


def test_indexing_in_x64_mode():
    def fn(x, i):
        return x[i], x.at[i].add(1), x[i[0]]

    with jax.enable_x64(True):
        calls = [(floats(n, 2), np.int64([1, -1, 2**32 + 1])) for n in (5, 7)]
        model = ps.export(fn, *calls[0], dynamic_axes=("n, 2", None), strict=True)
        check(model, fn, calls, compiles=1)


@pytest.mark.parametrize(
    ("fn", "sizes"),
    [
        (lambda x: jnp.packbits(x > 0), (9, 16)),
        (lambda x: jnp.trapezoid(jnp.ones(len(x) + 1), dx=x), (9, 1)),
    ],
)
def test_a_comparison_in_jax_is_a_guard(fn, sizes):
    calls = [(floats(n),) for n in sizes]
    for model in (ps.jit(fn, **UNBOUNDED), ps.export(fn, *calls[0], **UNBOUNDED)):
        check(model, fn, calls, compiles=2)


class Gain:
    def __init__(self, value):
        self.value = value


def test_a_dict_is_checked_at_the_sizes_that_it_has_entries_for():
    def build():
        table = {6: Gain(10.0)}
        return lambda x: x * table.setdefault(x.shape[0], Gain(1.0)).value

    calls = [(floats(n),) for n in (5, 6, 7)]
    check(ps.export(build(), *calls[0], **BOUNDED), build(), calls, compiles=1)
    check(ps.jit(build(), **BOUNDED), build(), [*calls, (floats(8),), (floats(9),)], compiles=1)


@dataclasses.dataclass(frozen=True)
class Key:
    size: int


@pytest.mark.parametrize(("entry", "key"), [(Key(12), Key), (12.0, lambda n: n)])
def test_an_entry_under_a_key_of_another_kind(entry, key):
    def build():
        table = {entry: 5.0}
        return lambda x: x * table.setdefault(key(len(x)), 1.0)

    check(ps.export(build(), floats(9), **BOUNDED), build(), [(floats(n),) for n in (9, 12)], 1)


def test_a_cache_that_real_ints_have_filled_costs_no_compile():
    half = functools.cache(lambda n: n // 2)
    table = {}

    def fn(x):
        return x[: half(len(x))] * table.setdefault(x.shape, len(x) ** -0.5)

    jitted = ps.jit(fn, **UNBOUNDED)
    check(jitted, fn, [(floats(n),) for n in (5, 6, 9)], compiles=1)
    assert strategies(jitted) == {"n": "padded"} and sorted(table) == [(5,), (6,), (9,)]


def test_a_size_times_epsilon_stays_symbolic():
    def fn(x):
        return x * (100 * (2 * np.finfo(np.float32).eps * len(x)))

    model = ps.export(fn, floats(13), dynamic_axes=("n",))
    check(model, fn, [(floats(n) * 1e4,) for n in (9, 13, 16)], compiles=1)
