"""Sizes that come from data or change in a loop. Eager JAX, or a loop in Python, is the answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from tests.harness import assert_same, count_compiles, floats, line_of
from tests.ops.python_loops import eagerly

N = ({0: "n"},)
BUCKETS = ps.buckets.power_of_two()


def data(n, hits):
    """Rows of which `hits` have a first column above 0.5. Some numbers repeat."""
    x = np.round(floats(n, 3) * 4) / 4
    x[:, 0] = np.random.default_rng(n).permutation(np.linspace(0, 0.4, n) + (np.arange(n) < hits))
    return x.astype(np.float32)


CALLS = [data(19, 0), data(22, 1), data(27, 2), data(32, 9)]
CASES = {}


def case(compiles=1):
    def register(fn):
        CASES[fn.__name__] = fn, compiles
        return fn

    return register


def kept(x):
    return x[x[:, 0] > 0.5]


def count(x):
    return (x[:, 0] > 0.5).sum()


def labels(x):
    return (abs(x[:, 1]) * 2).astype(np.int32)


@case(2)
def early_return(x):
    if len(some := kept(x)) == 0:
        return {"none": jnp.zeros(3)}
    return some[some[:, 1].argmax()]


@case()
def untaken_branch_would_fail(x):
    some = kept(x)
    return lax.cond(count(x) > 0, lambda: some.max() + some[0, 1], lambda: jnp.float32(0))


@case(2)
def branch_on_the_length(x):
    some = kept(x)
    return lax.cond(len(some) > 0, lambda: some[some[:, 1].argmin()], lambda: jnp.zeros(3))


@case()
def second_mask_and_sorting(x):
    some = kept(x)
    order = jnp.argsort(-some[:, 1])
    return some[some[:, 2] > 0], some[order][::-1], some[jnp.nonzero(some[:, 1] > 0)[0]], some[:3]


@case(2)
def top_three(x):
    scores = kept(x)[:, 1]
    return lax.top_k(scores, min(3, len(scores)))


@case()
def padded_back(x):
    some = kept(x)
    return jnp.pad(some, ((0, len(x) - len(some)), (0, 0))), jax.nn.softmax(some, 0), some.mean(0)


@case()
def numpys_selections(x):
    mask = x[:, 0] > 0.5
    return (
        jnp.compress(mask, x, axis=0),
        jnp.compress(mask[:3], x, axis=1),
        jnp.extract(x > 1, x),
        jnp.flatnonzero(x > 1),
        jnp.argwhere(x > 1),
        jnp.delete(x, jnp.flatnonzero(mask), 0),
    )


@case()
def numpys_counts(x):
    some = labels(kept(x))
    return (
        jnp.bincount(labels(x)),
        jnp.bincount(some, kept(x)[:, 2], minlength=2),
        jnp.repeat(x, labels(x), 0),
        labels(x).repeat(count(x) % 3),
        jax.ops.segment_sum(x, labels(x)),
    )


@case()
def trimming(x):
    marks = x * (x[:, :1] > 0.5)
    return [jnp.trim_zeros(marks[:, 0], ends) for ends in ("fb", "f", "b")], jnp.trim_zeros(marks)


@case()
def unique_rows(x):
    rows = jnp.sign(x[:, 1:])
    return jnp.unique(rows, True, True, True, axis=0), jnp.unique_counts(labels(kept(x)))


@case()
def set_operations(x):
    a, b = x[:, 1], kept(x)[:, 1:]
    sets = [f(a, b) for f in (jnp.setdiff1d, jnp.union1d, jnp.setxor1d)]
    return sets, jnp.intersect1d(a, b, return_indices=True), jnp.setdiff1d(b, a)


@case()
def integers_as_sizes(x):
    k = count(x)
    return (
        jnp.arange(k) * x.mean(),
        jnp.arange(7, k, -2),
        jnp.ones((k, 2)) * jnp.eye(k).sum(1, keepdims=True),
        jax.nn.one_hot(labels(x), k + 1),
    )


@case()
def integers_in_slices(x):
    k = count(x)
    return x[:k], x[-k:, 1], x[k:2:-2], x[k : k + 3] * x[:3], x.at[1:k, : k - 1].add(1)


@case()
def buffer_cut_to_steps(x):
    def step(state):
        steps, y, history = state
        return steps + 1, 0.6 * y, history.at[steps].set(abs(y).sum())

    start = 0, x * count(x), jnp.zeros(16)
    steps, _, history = lax.while_loop(lambda s: abs(s[1]).sum() > 0.5, step, start)
    return history[:steps]


@case()
def groups_in_a_scan(x):
    def step(total, k):
        own = x[labels(x) == k]
        best = lax.cond(len(own) > 0, lambda: own.max(0), lambda: jnp.zeros(3))
        return total + jnp.sort(own[:, 2])[:2].sum(), best

    return lax.scan(step, jnp.float32(0), jnp.arange(9))


@case()
def prefixes(x):
    return lax.fori_loop(1, len(x), lambda i, y: y.at[i].set(x[i] - x[:i].mean(0)), x)


@case()
def gradient_through_a_scan(x):
    def total(x):
        def step(h, k):
            own = (x * h)[labels(x) >= k]
            return jnp.tanh(h + jnp.cumsum(own, 0).sum(0) / 99), (own**2).sum()

        return sum(y.sum() for y in lax.scan(step, jnp.ones(3), jnp.arange(3)))

    return jax.value_and_grad(total)(x)


@case()
def branches_of_different_sizes(x):
    def either(x):
        return lax.cond(count(x) % 2 == 0, lambda: jnp.sin(kept(x)), lambda: x[:4] ** 2)

    return either(x), jax.grad(lambda x: either(x).sum())(x)


@case()
def carry_grows_five_times(x):
    def grown(x):
        return lax.fori_loop(0, 5, lambda _, y: jnp.append(y, jnp.tanh(y[-3:].sum())), x[:, 1])

    return grown(x), jax.grad(lambda x: (grown(x) ** 2).sum())(x)


@case()
def carry_grows_until_small(x):
    start = jnp.float32(count(x))[None]
    return lax.while_loop(lambda y: y[-1] > 0.5, lambda y: jnp.append(y, 0.6 * y[-1]), start)


@case()
def suppression(x):
    """One carry shrinks to nothing, and the other grows from it."""

    def step(state):
        left, chosen = state
        best = left[left[:, 0].argmax()]
        return left[abs(left[:, 1] - best[1]) > 0.3], jnp.concatenate([chosen, best[None]])

    return lax.while_loop(lambda state: len(state[0]) > 0, step, (kept(x), jnp.zeros((0, 3))))


@case()
def a_jitted_selection_twice(x):
    select = jax.jit(kept)
    return select(x), select(1 - x).sum(0)


@case()
def appending_in_a_branch(x):
    def step(found, v):
        return lax.cond(v > 0.5, lambda: jnp.append(found, v), lambda: found), None

    return lax.scan(step, jnp.zeros(0), x[:, 0])[0]


@case()
def carries_that_swap(x):
    start = kept(x)[:, 1], x[:, 2]
    return lax.fori_loop(0, 3, lambda _, c: (c[1], jnp.append(c[0], 1.0)), start)


@case()
def beam_search(x):
    def step(beams, row):
        scores = (beams[:, None] + row).ravel()
        return lax.top_k(scores, jax.core.min_dim(4, len(scores)))[0], None

    return lax.scan(step, jnp.zeros(1), x)[0]


IN_MAKE_TEST = "early_return untaken_branch_would_fail groups_in_a_scan suppression".split()


def made(how, fn, reloaded, **options):
    options = {"dynamic_axes": N, "buckets": BUCKETS, **options}
    if how == "jit":
        return ps.jit(fn, **options)
    return reloaded(ps.export(fn, CALLS[0], **options), promote=False)


def _tier(i, name, how):
    if name in IN_MAKE_TEST and how == "jit":
        return ()
    return pytest.mark.long if how == ("jit", "file")[i % 2] else pytest.mark.large


@pytest.mark.parametrize(
    ("name", "how"),
    [
        pytest.param(n, how, marks=_tier(i, n, how))
        for i, n in enumerate(CASES)
        for how in ("jit", "file")
    ],
)
def test_cases(name, how, reloaded):
    fn, compiles = CASES[name]
    expected = [eagerly(fn, x) for x in CALLS]
    model = made(how, fn, reloaded)
    with count_compiles() as seen:
        found = [model(x) for x in (*CALLS, *CALLS[::-1])]
    assert_same(jax.tree.map(np.asarray, found), [*expected, *expected[::-1]])
    assert len(seen) == model.stats.compiles == compiles


@pytest.mark.large
@pytest.mark.parametrize(
    "name",
    """
    untaken_branch_would_fail branch_on_the_length top_three integers_in_slices groups_in_a_scan
    gradient_through_a_scan branches_of_different_sizes carry_grows_five_times
    """.split(),
)
def test_cases_in_a_ragged_batch(name):
    fn, _ = CASES[name]
    found = ps.unstack(jax.jit(ps.vmap(fn))(ps.stack(CALLS, *N)))
    assert_same(found, [eagerly(fn, x) for x in CALLS])


def weighed(x):
    if len(some := kept(x)) < 2:
        return jnp.sin(x).sum() + some.sum()
    return (jnp.repeat(some, labels(some), 0) ** 2).sum() + some.max()


@pytest.mark.long
def test_the_gradient_of_a_function_that_branches():
    jitted = ps.jit(weighed, dynamic_axes=N, buckets=BUCKETS)
    for x in (*CALLS, *CALLS):
        assert_same(jax.value_and_grad(jitted)(x), eagerly(jax.value_and_grad(weighed), x))
    assert jitted.stats.compiles == 4


def test_map_runs_each_request_on_its_own_path(reloaded):
    model = made("file", early_return, reloaded)
    assert_same(model.map([(x,) for x in CALLS]), [eagerly(early_return, x) for x in CALLS])


def largest(x):
    return kept(x).max()


def first(x):
    return kept(x)[0]


def largest_of_each(x):
    return lax.map(lambda k: x[labels(x) == k].max(), jnp.arange(20))


def negative(x):
    return jnp.zeros(count(x) - 1)


@pytest.mark.parametrize("fn", [largest, first, largest_of_each, negative])
def test_what_numpy_refuses_is_refused_with_its_line(fn):
    with pytest.raises((ValueError, IndexError, TypeError)):
        eagerly(fn, CALLS[0])
    with pytest.raises(ps.ShapeError, match=r"0 elements|negative") as caught:
        ps.jit(fn, dynamic_axes=N)(CALLS[0])
    assert caught.value.location == line_of(fn, "return")


@pytest.mark.long
@pytest.mark.parametrize("how", ["jit", "file"])
def test_a_path_on_which_the_function_raises(how, reloaded):
    def fn(x):
        if len(some := kept(x)) > 2:
            raise AssertionError("too many")
        return some

    model = made(how, fn, reloaded)
    assert_same(model(CALLS[2]), kept(CALLS[2]))
    with pytest.raises(AssertionError if how == "jit" else ps.ShapeError, match="too many"):
        model(CALLS[3])
    assert_same(model(CALLS[0]), kept(CALLS[0]))


def test_the_fixes_that_errors_suggest():
    def fixed(x):
        some, bounded = kept(x), jnp.arange(100)[: count(x)]
        pieces = lax.fori_loop(0, 2, lambda k, y: jnp.append(y, x[labels(x) == k, 1]), jnp.zeros(0))
        return some.max(initial=-1), bounded, jnp.bincount(labels(x), length=4), pieces

    found = ps.unstack(jax.jit(ps.vmap(fixed))(ps.stack(CALLS[::3], *N)))
    assert_same(found, [eagerly(fixed, x) for x in CALLS[::3]])
    with pytest.raises(ps.ExportError, match=r"(?s)no shape bounds.*jnp.arange\(100\)"):
        ps.vmap(lambda x: jnp.arange(count(x)))(ps.stack(CALLS, *N))
    with pytest.raises(ps.ExportError, match="onto the carry"):
        ps.jit(lambda x: lax.map(lambda k: x[labels(x) == k], jnp.arange(2)))(CALLS[0])
