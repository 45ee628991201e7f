"""What `ps.vmap` promises beyond the op table: branches, isolation, memory, and clear errors."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from examples import molecules
from tests.harness import assert_same, floats, line_of
from tests.programs.fuzz import check_ragged
from tests.ragged.examples import check_gradients, check_values, once, poisoned

N = ({0: "n"},)
MAYBE_EMPTY = ({0: ps.Dim("n", min=0)},)
W = floats(3, 3) / 2


def rows(*sizes):
    return [(floats(n, 3, seed=i),) for i, n in enumerate(sizes)]


def some_long(*functions, step=3):
    return [
        pytest.param(fn, id=fn.__name__, marks=pytest.mark.long if i % step else ())
        for i, fn in enumerate(functions)
    ]


def branch_on_a_size(w, x):
    return jnp.log(x @ w + 9)[2:] if len(x) > 4 else jnp.tile(x * w[0], (2, 1))


def one_size_apart(w, x):
    return w if len(x) == 3 else x @ w / (len(x) + 1) ** 0.5


def empty_apart(w, x):
    return (x @ w).max(0) if len(x) else w[0]


def all_empty_or_not(w, x):
    return jnp.concatenate([w[:1], x @ w]).sum(0), jnp.cumsum(x, 0), x @ x.T


def untaken_branch_is_nan(w, x):
    total = x.sum() - 4
    return lax.cond(total > 0, lambda: jnp.sqrt(total) * x @ w, lambda: x * w[1])


def nobody_takes_the_branch(w, x):
    return lax.cond(x.sum() > 99, lambda: x @ (w * np.inf), lambda: x @ w)


def shared_predicate(w, x):
    return lax.switch(w.argmax() % 2, [lambda: x @ w, lambda: jnp.sin(x @ w.T)])


def layers_by_index(w, x):
    return lax.fori_loop(0, 3, lambda i, h: jnp.tanh(h * w[i] + h.sum(0) / 9), x)


@jax.custom_vjp
def _clipped(w):
    return w


_clipped.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


def gradient_clipped_per_example(w, x):
    return x @ _clipped(w)


@pytest.mark.parametrize(
    "fn",
    some_long(
        branch_on_a_size,
        one_size_apart,
        empty_apart,
        untaken_branch_is_nan,
        all_empty_or_not,
        shared_predicate,
        layers_by_index,
        gradient_clipped_per_example,
        nobody_takes_the_branch,
    ),
)
def test_values_and_gradients(fn):
    examples = rows(6, 0, 3, 1, 9, 0)
    check_values(lambda x: fn(jnp.asarray(W), x), examples, MAYBE_EMPTY)
    check_gradients(fn, W, examples, MAYBE_EMPTY)


@pytest.mark.long
def test_selections():
    def fn(w, x):
        kept = x[x[:, 0] > 0.5]
        return jnp.sin(kept @ w), kept[:, 1].sum(), jnp.unique(x.round())

    examples = [*rows(6, 1, 9), (-abs(floats(2, 3)),)]
    found = once(ps.vmap(fn, (None, 0)), W, *poisoned(examples, N))
    assert_same(ps.unstack(found), [fn(W, jnp.asarray(x)) for (x,) in examples])

    def together(w):
        return ps.vmap(lambda x: fn(w, x)[0].sum())(*poisoned(examples, N)).sum()

    alone = jax.grad(lambda w: sum(fn(w, jnp.asarray(x))[0].sum() for (x,) in examples))(W)
    assert_same(once(jax.grad(together), W), alone)


def test_a_key_for_each_example():
    def fn(key, x):
        a, b = jax.random.split(key)
        return x.T + jax.random.normal(a, x.T.shape), jax.random.permutation(b, x)

    examples = [(jax.random.key(n), floats(n, 3)) for n in (5, 1, 9)]
    check_values(fn, examples, (None, *N))


def test_nan_in_one_example_reaches_no_other():
    def fn(w, x):
        h = x @ w
        h = h - h.mean(0) + jax.nn.softmax(h @ h.T) @ h + h.max(0) + jnp.cumsum(h, 0)[::-1]
        return h[1:] - h[:-1] + h[jnp.arange(len(x) - 1) + 5]

    examples = rows(3, 4, 2, 9)
    examples[1][0][:] = np.nan
    check_values(lambda x: fn(W, x), examples, N)
    check_gradients(lambda _, x: fn(W, x), (), examples, N, 1e-4)


@pytest.mark.parametrize("mode", [None, "clip", "fill"])
def test_indices_out_of_range_behave_as_alone(mode):
    def fn(x, i):
        at = x.at[i]
        return at.get(mode=mode), at.add(x[i], mode=mode), x.at[i[0]].set(7, mode=mode), x[i, i]

    examples = [
        (floats(n, 3), np.int32([n, -1, -n - 1, 0, 2**31 - 1, 2][:k]))
        for n, k in ((2, 6), (5, 1), (1, 4))
    ]
    check_values(fn, examples, (*N, "k"))


def test_long_sums_are_as_accurate_as_alone():
    examples = [(np.full(n, 0.1, np.float32),) for n in (200_000, 3, 129)]
    check_values(jnp.sum, examples, N)


def embedding(w, x):
    return w["table"][(x[:, 0] * 99).astype(int)]


def positions(w, x):
    return w["table"][: len(x)] * x


def dense_layers(w, x):
    h = jnp.tanh(x @ w["square"])
    h = jnp.concatenate([w["square"][:1], h[1:] - h[:-1] + h.mean(0)])
    return jnp.tanh(jax.nn.softmax(h @ h[-1]) @ h @ w["square"])


def moved_rows(w, x):
    return jnp.concatenate([x] * 5).ravel().sum() * (x > 0).any(0) * w["square"][0]


def one_row_each(w, x):
    row = w["table"][x[0, 0].astype(int)]
    return jnp.dot(x.astype(jnp.bfloat16), w["square"]) * row


def scanned_layers(w, x):
    return lax.scan(lambda h, m: (jnp.tanh(h @ m), None), x, jnp.stack([w["square"]] * 2))[0]


def recurrent(w, x):
    return lax.scan(lambda h, row: (jnp.tanh(h @ w["square"] + row), None), x[0], x)[0]


def convolution(w, x):
    return lax.conv_general_dilated(x.T[None], jnp.stack([w["square"]] * 3, 2), (2,), "SAME")


def _scratch(fn, lengths, width):
    w = {"table": floats(1024, width), "square": floats(width, width)}
    batch = ps.stack([floats(n, width) for n in lengths], {0: "n"})
    mapped = ps.vmap(lambda w, x: jnp.sin(fn(w, x)).sum(), (None, 0))
    step = jax.jit(jax.grad(lambda w, batch: mapped(w, batch).sum()))
    return step.lower(w, batch).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "fn", some_long(dense_layers, embedding, positions, moved_rows, scanned_layers, step=5)
)
def test_memory_follows_the_sum_of_the_lengths(fn):
    one_padded_array = 4 * 64 * 1000 * 32
    assert _scratch(fn, [1000, *[3] * 63], 32) < one_padded_array / 2


@pytest.mark.parametrize(
    "fn",
    some_long(
        recurrent,
        dense_layers,
        embedding,
        positions,
        scanned_layers,
        convolution,
        one_row_each,
        step=7,
    ),
)
def test_a_shared_gradient_is_not_held_per_example(fn):
    one_for_each = 4 * 64 * 512 * 512
    assert _scratch(fn, [3] * 64, 512) < one_for_each / 2


def test_effects_happen_once_for_each_example_that_reaches_them():
    seen = []

    def fn(x):
        lax.cond(len(x) > jnp.int32(2), lambda: jax.debug.callback(seen.append, x), lambda: None)
        return jax.pure_callback(
            lambda y: np.asarray(y).sum(), jax.ShapeDtypeStruct((), x.dtype), x
        )

    examples = rows(3, 1, 5)
    found = once(ps.vmap(fn), *poisoned(examples, N))
    assert_same(found, np.array([x.sum() for (x,) in examples]))
    jax.effects_barrier()
    assert_same(sorted(seen, key=len), [examples[0][0], examples[2][0]])


def test_a_loop_in_a_branch_ends_for_those_that_skip_it():
    def fn(x):
        def halve():
            return lax.while_loop(lambda v: v.sum() > 1, lambda v: v / 2, x)

        return lax.cond(jnp.isfinite(x).all(), halve, lambda: x)

    check_values(fn, [*rows(5), (np.full((2, 3), np.inf, np.float32),)], N)


def test_keywords_closures_and_results_that_all_share():
    def fn(pair, scale, *, shift):
        return {"y": pair[0] * pair[1] * scale + shift, "n": len(pair[0]), "w": W, "name": "text"}

    xs, shifts = [x for (x,) in rows(2, 5)], floats(2)
    found = ps.vmap(fn, ((0, None), None))((ps.stack(xs, *N), W[0]), 2, shift=shifts)
    assert found.pop("name") == "text"
    expected = [
        {"y": x * W[0] * 2 + shift, "n": np.int32(len(x)), "w": W}
        for x, shift in zip(xs, shifts, strict=True)
    ]
    assert_same(ps.unstack(found), expected)


def test_axes_of_one_name_that_disagree():
    a, b = (ps.stack([*map(floats, sizes)], "n") for sizes in ((2, 3), (3, 2)))
    add = ps.vmap(jnp.add)
    with pytest.raises(ps.ShapeError, match=r"(?s)example 0, n is 2 .* and 3 .*test_vmap.py"):
        add(a, b)
    jitted = jax.jit(lambda a, b: add(a, b))
    assert_same(ps.unstack(jitted(a, a)), [2 * floats(2), 2 * floats(3)])
    with pytest.raises(Exception, match="One name is one size"):
        jax.block_until_ready(jitted(a, b))

    # Leaves that could be from one stack get no callback.
    a, b = (ps.stack([(floats(n), floats(n)) for n in sizes], "n") for sizes in ((2, 3), (3, 2)))
    assert np.isnan(ps.unstack(jitted(a[0], b[1]))[0]).all()


def test_an_example_that_the_function_fails_on():
    def fn(x):
        return x + jnp.asarray(W)[: len(x)]

    mapped = ps.vmap(fn)
    check_values(fn, rows(3, 2), N)
    with pytest.raises(ps.ShapeError, match=r"(?s)example 1, at n=5.*test_vmap.py"):
        mapped(*ps.stack(rows(3, 5), N))
    with pytest.raises(Exception, match="fails on an example"):
        jax.block_until_ready(jax.jit(mapped)(*ps.stack(rows(3, 5), N)))


def no_padded_form(x):
    return jnp.linalg.eigh(x @ x.T)[0]


def needs_a_number(x):
    return x * np.arange(len(x))[:, None]


def another_rank(x):
    return x if len(x) > 3 else x[0]


@pytest.mark.parametrize(
    ("fn", "message"),
    [(no_padded_form, "eigh"), (needs_a_number, "concrete"), (another_rank, "cannot be stacked")],
)
def test_refusals_name_the_line(fn, message):
    with pytest.raises(ps.ExportError, match=message) as error:
        jax.jit(ps.vmap(fn))(*ps.stack(rows(2, 5), N))
    assert error.value.location == line_of(fn, "return")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ps.vmap(jnp.add, (0, 1)), "0 or None"),
        (lambda x: ps.vmap(jnp.add, (0,))(x, x), "does not match"),
        (lambda x: ps.vmap(jnp.add)(x, W), "has 2 examples, but args.1. has 3"),
        (lambda x: ps.vmap(jnp.add)(x, 1.0), "a scalar"),
        (lambda x: ps.vmap(jnp.sum, None)(W), "at least one array"),
        (lambda x: ps.vmap(jnp.sum)(jax.tree.map(lambda y: y[:1], x)), "cut to 1"),
        (lambda x: ps.vmap(jnp.sum)(jax.tree.map(np.float16, x)), "have become float16"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ps.Error, match=message):
        call(*ps.stack(rows(2, 5), N))


@pytest.mark.long
def test_jaxs_debugging_tools_find_nothing(quick_collections):
    def loss(w, x):
        return jax.nn.softmax(x / jnp.linalg.norm(x, axis=1, keepdims=True) @ w @ x.T).std()

    examples = rows(2, 5)
    expected = jax.grad(lambda w: sum(loss(w, x) for (x,) in examples))(W)
    with jax.checking_leaks(), jax.debug_nans(True):
        found = jax.grad(lambda w: ps.vmap(loss, (None, 0))(w, *ps.stack(examples, N)).sum())(W)
    assert_same(found, expected)


def test_a_collective_over_an_outer_vmap_is_refused():
    def inner(w):
        return ps.vmap(lambda x: lax.pmean(w * x.sum(), "e"))(*ps.stack(rows(2, 5), N))

    with pytest.raises(ps.ExportError, match="collective"):
        jax.vmap(inner, axis_name="e")(jnp.arange(2.0))


def test_ps_jit_warns_once_of_a_list_of_examples():
    total, rng = ps.jit(lambda xs: sum(x.sum() for x in xs)), np.random.default_rng(0)
    with pytest.warns(ps.FallbackWarning, match="ps.stack") as seen:
        for _ in range(7):
            total([floats(n) for n in rng.integers(1, 200, 5)])
    assert len(seen) == 1
    with warnings.catch_warnings(action="error"):  # The levels of a pyramid are no examples.
        total.clear_cache()
        for n in (8, 20, 40, 90, 200, 500):
            total((floats(n, 2), floats(600 - n), floats(n % 7 + 1, 2, 2)))
            total([floats(n), floats(n // 2), floats(n // 4)])


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed):
    check_ragged(seed)


@pytest.mark.long
def test_the_example_reaches_the_losses_of_a_batch_joined_by_hand():
    ours = molecules.train(molecules.mapped_loss, lambda x: ps.stack(x, molecules.AXES), 3)
    assert_same(np.array(ours), np.array(molecules.train(molecules.joined_loss, molecules.join, 3)))
