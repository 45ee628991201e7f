"""Python on a symbolic size: it is exact, or it notices and hands over to concrete traces."""

import concurrent.futures
import dataclasses
import fractions
import functools
import importlib
import logging
import math
import operator
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import polyshape as ps
from polyshape.compiler import explore
from polyshape.frontend import advice
from tests.harness import assert_same, check, floats, line_of, strategies

CALLS = [(floats(n),) for n in (4, 6, 12, 45)]
OPTIONS = {"dynamic_axes": ("n",), "buckets": [64]}
CACHE = {}


def attempt(fn, otherwise):
    try:
        return fn()
    except Exception:
        return otherwise


def in_thread(x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return x * pool.submit(lambda n: 2.0 if n == 4 else 1.0, x.shape[0]).result()


def memoised(shape):
    if shape not in CACHE:
        CACHE[shape] = shape[0] + 1
    return CACHE[shape]


def chatty(x):
    print("tracing", x, x.shape, f"{x.shape[0]:>4}")
    logging.getLogger("user").warning("%s rows", len(x))
    sys.stderr.write(f"{len(x)} rows\n")
    message = f"{x.shape} is too long"
    if len(x) > 1000:
        raise ValueError(message)
    return x.mean()


def counted_in_a_local_dict(x):
    counts = {4: 1}
    counts[len(x)] = counts.get(len(x), 0) + 1
    return x * len(counts)


def with_an_override(x):
    options = types.SimpleNamespace(scales={6: 3.0})
    return x * options.scales.setdefault(len(x), 1.0)


def with_a_warm_cache(x):
    options = types.SimpleNamespace(scales={(6,): (6, 6**-0.5), (4, 4): None})
    return x * options.scales.setdefault(x.shape, (len(x), len(x) ** -0.5))[1]


def one_length(x):
    lengths = {len(y) for y in (x, x + 1)}
    if len(lengths) != 1:
        raise ValueError(f"These differ: {lengths}")
    return x * lengths.pop()


def intersects(x):
    sizes = {len(x), 3}
    return x * (len(sizes) + 10 * bool(sizes & {6}))


def float_from_a_loop(x):
    kept = {}

    def body(carry, _):
        kept["scale"] = 1 / len(x)
        return carry, None

    return jax.lax.scan(body, x, length=2)[0] * kept["scale"]


def chained(x):
    for _ in range(12):
        x = x[1:] - 0.5 * x[:-1]
    return x


cached = functools.lru_cache(lambda n: 2 * n)
# With the most compiles that `CALLS` may take.
SYMBOLIC = {
    "len": (lambda x: x.sum() / len(x), 1),
    "index": (lambda x: (x[len(x) - 1], x[x.shape[0] // 2], x.at[len(x) - 2].set(0)), 1),
    "float_branch": (lambda x: x if x.shape[0] / 16 > 1 else -x, 2),
    "threshold": (lambda x: x if 0.7 * len(x) >= 31.5 else -x, 2),
    "ceil": (lambda x: jnp.ones(math.ceil(len(x) / 8)) * math.floor(len(x) * 1.5), 1),
    "array_split": (lambda x: jnp.array_split(x, 3), 1),
    "diag_indices": (lambda x: jnp.outer(x, x).at[jnp.diag_indices(len(x))].set(1), 1),
    "gradient": (jnp.gradient, 1),
    "stft": (lambda x: jax.scipy.signal.stft(x, nperseg=4, noverlap=1), 1),
    "isinstance": (
        lambda x: (
            x * (isinstance(len(x), int) + np.isscalar(x.size) + isinstance(len(x) / 2, float))
        ),
        1,
    ),
    "type": (lambda x: x * (type(x.shape[0]) is int), 1),
    "typeof": (lambda x: x * 2 if jax.typeof(x) == jax.typeof(jnp.ones(4)) else x, 2),
    "eval_shape": (
        lambda x: x * (jax.eval_shape(jnp.sin, x) == jax.eval_shape(jnp.sin, floats(4))),
        2,
    ),
    "tree_map": (lambda x: x * all(jax.tree.map(operator.eq, x.shape, (4,))), 2),
    "thread": (in_thread, 2),
    "negative_power": (lambda x: x * len(x) ** -2 + 0.5 ** len(x), 1),
    "numpy_product": (lambda x: x.reshape(np.prod(x.shape), 1).sum() / np.prod(x.shape), 1),
    "caches": (lambda x: x * memoised(x.shape) * cached(len(x)), 1),
    "static_argument": (lambda x: _scale(x, len(x)), 1),
    "distinct": (lambda x: x * len({len(x), 6, x.size}), 2),
    "warm_cache": (with_a_warm_cache, 1),
    "one_length": (one_length, 1),
    "float_is_no_array": (
        lambda x: x * (1 + eqx.is_array(len(x) / 2) + hasattr(len(x) / 2, "shape")),
        1,
    ),
    "messages": (chatty, 1),
    "zero_divisor": (lambda x: x * attempt(lambda: 24 // (len(x) - 6), 7), 2),
    "chained_slices": (chained, 4),
    "array_of_a_float": (lambda x: x * ~(jnp.asarray(len(x) / 2) > 3), 1),
}
_scale = jax.jit(lambda x, k: x * k, static_argnums=1)


@pytest.mark.parametrize("name", SYMBOLIC)
@pytest.mark.long
def test_common_code_exports_with_no_bounds(name, reloaded):
    fn, most = SYMBOLIC[name]
    expected = [jax.jit(fn)(*call) for call in CALLS]
    options = {"dynamic_axes": ("n",), "buckets": ps.buckets.linear(64)}
    for model in (reloaded(ps.export(fn, *CALLS[1], **options)), ps.jit(fn, **options)):
        assert_same([model(*call) for call in CALLS], expected)
        assert strategies(model) == {"n": "padded"} and 1 <= model.stats.compiles <= most


HANDED_OVER = {
    "caught_int": lambda x: x / attempt(lambda: int(x.shape[0]), 1),
    "caught_range": lambda x: x / attempt(lambda: len(range(x.shape[0])), 1),
    "caught_reshape": lambda x: attempt(lambda: x.reshape(-1, 4), x[:, None]).max(1).sum(),
    "caught_broadcast": lambda x: attempt(lambda: x + jnp.ones(6), x),
    "exponent": lambda x: x * 2 ** -x.shape[0],
    "past_int32": lambda x: x * (x.shape[0] * 2654435761 % 97),
    "round": lambda x: x * round(0.7 * x.shape[0]),
    "cast": lambda x: jnp.asarray(0.29 * (len(x) + 55), np.int32),
    "text": lambda x: x * len(f"{x.shape[0]}"),
    "numpy_dtype": lambda x: (x > 0).astype("int8") * 100 * np.prod(x.shape),
    "bits": lambda x: x * attempt(lambda: len(x).bit_length() + (len(x) & 3), 0),
    "local_dict": counted_in_a_local_dict,
    "text_of_a_type": lambda x: x * ("[6]" in str(jax.typeof(x))),
    "override": with_an_override,
    "intersection": intersects,
    "float_from_a_loop": float_from_a_loop,
    "numpy_truth": lambda x: jnp.where(~(np.prod(x.shape) > 5), x, 0),
    "numpy_type": lambda x: x * (type(np.prod(x.shape)) is int),
    "fraction": lambda x: x * (len(x) == fractions.Fraction(6)),
    "member": lambda x: x * (6 in {len(x), 1}),
}


@pytest.mark.parametrize("name", HANDED_OVER)
@pytest.mark.long
def test_the_rest_is_noticed(name, reloaded):
    fn = HANDED_OVER[name]
    with pytest.raises(ps.ExportError, match="concrete size for n") as caught:
        ps.export(fn, *CALLS[1], dynamic_axes=("n",))
    assert caught.value.location.startswith("test_size_python.py:")
    expected = [jax.jit(fn)(*call) for call in CALLS]
    for model in (reloaded(ps.export(fn, *CALLS[1], **OPTIONS)), ps.jit(fn, **OPTIONS)):
        assert_same([model(*call) for call in CALLS], expected)
        assert strategies(model) == {"n": "retraced"} and 1 <= model.stats.compiles <= 2


def test_a_product_that_leaves_int32_only_at_some_sizes():
    def fn(x):
        return x * (x.shape[0] * 1000003 % 97)

    calls = [(floats(5),), (floats(3000),), (floats(3001),)]
    check(ps.jit(fn, dynamic_axes=("n",)), fn, calls, compiles=2)
    model = ps.export(fn, *calls[0], dynamic_axes=("n",))
    check(model, fn, calls[:1], compiles=1)
    with pytest.raises(ps.ShapeError, match="int32"):
        model(*calls[1])
    bounded = ps.export(fn, *calls[1], dynamic_axes=([ps.Dim("n", min=2990, max=3010)],))
    check(bounded, fn, calls[1:], compiles=1)


def test_polyfit_exports_with_no_bounds():
    def fn(x):
        return jnp.polyfit(x, jnp.sin(x), 2)

    model = ps.export(fn, *CALLS[1], dynamic_axes=("n",), strict=True)
    check(model, fn, CALLS[2:], 2, 1e-4)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Sized:
    x: jax.Array
    n: object = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize(
    ("fn", "strategy"),
    [
        (lambda x: Sized(x, (len(x), 2 * len(x) + 1)), "padded"),
        (lambda x: sparse.BCOO((x, jnp.arange(len(x))[:, None]), shape=x.shape), "padded"),
        (lambda x: Sized(x, len(x) / 4), "retraced"),
        (lambda x: Sized(x, f"{len(x)} rows"), "retraced"),
    ],
)
def test_results_hold_true_sizes_in_their_metadata(fn, strategy, reloaded):
    live = ps.export(fn, *CALLS[0], **OPTIONS)
    for model in (ps.jit(fn, **OPTIONS), live, reloaded(live)):
        check(model, fn, CALLS, compiles=1)
        assert strategies(model) == {"n": strategy}
    expected = [jax.jit(fn)(*call) for call in CALLS]
    assert_same([live.map(CALLS), jax.jit(live)(*CALLS[1])], [expected, expected[1]])


@pytest.mark.parametrize("axes", [([0],), None])
def test_arguments_whose_metadata_follows_an_axis(axes):
    def fn(sized):
        return Sized(sized.x - sized.x.sum() / sized.n[0], sized.n)

    jitted = ps.jit(fn, dynamic_axes=axes, buckets=[64])
    calls = [(Sized(floats(n), (n, 3)),) for n in range(5, 12)]
    for call in calls:
        assert_same(jitted(*call), fn(*call))
    assert jitted.stats.compiles <= (2 if axes else 3)
    assert_same(jitted(Sized(floats(7), (2, 3))), fn(Sized(floats(7), (2, 3))))


def repeated_twice(x):
    counts = np.array([1, 0, 1])
    first = ps.ops.repeat(x, counts, 9, axis=1)
    counts += 1
    return first, ps.ops.repeat(x, counts, 9, axis=1), ps.ops.repeat(x, [0, 2, 1], 9, axis=1)


DATA_DEPENDENT = {
    "mask": lambda x: x[x[:, 0] > 0],
    "two_axes": lambda x: jnp.log(x[x > 0]).sum(),
    "columns": lambda x: x[..., x.sum(0) > 2][1:],
    "assign": lambda x: x.at[x > 1].multiply(0.5),
    "nonzero": lambda x: (jnp.nonzero(x > 1), jnp.where(x[:, 0] < 0), jnp.flatnonzero(x > 0)),
    "unique": lambda x: jnp.unique(jnp.round(x).astype(int), return_counts=True),
    "unique_counts": lambda x: tuple(jnp.unique_counts(jnp.round(x).at[:2, 0].set(np.nan))),
    "narrow_counts": lambda x: ps.ops.repeat(x, np.uint8([100, 100, 100]), 300, axis=1),
    "changed_counts": repeated_twice,
    "repeat": lambda x: ps.ops.repeat(x, (abs(x[:, 0]) * 2).astype(int) % 4, 3 * len(x)),
    "repeat_columns": lambda x: ps.ops.repeat(x, (x[0] > 0) * 2, 6, axis=-1).sum(0),
}


@pytest.mark.parametrize("name", DATA_DEPENDENT)
@pytest.mark.long
def test_sizes_that_depend_on_data(name, reloaded):
    fn, calls = DATA_DEPENDENT[name], [jnp.asarray(floats(n, 3)) for n in (5, 7, 8)]
    exported = ps.export(fn, calls[0], dynamic_axes=("n, 3",))
    for model in (reloaded(exported), ps.jit(fn, dynamic_axes=("n, 3",))):
        assert_same([model(x) for x in calls], [fn(x) for x in calls])
        assert model.stats.compiles == 1
    assert ps.compare(exported, fn, [{"n": 6}]).ok


def test_a_nested_jit_keeps_no_size_that_depends_on_data():
    inner, x = jax.jit(lambda y: y[y > 0].sum()), floats(6)
    for scale in (1, 2):
        assert_same(ps.jit(lambda y, k=scale: k * inner(y))(x), scale * x[x > 0].sum())
    with pytest.raises(jax.errors.NonConcreteBooleanIndexError):
        inner(x)


def test_proposed_bounds_are_within_the_limit_on_traces(monkeypatch):
    def fn(x):
        return x * math.log(x.shape[0] * x.shape[1])

    monkeypatch.setattr(advice, "_SUGGESTED_TRACES", 9)
    monkeypatch.setattr(explore, "MAX_TRACES", 9)
    with pytest.raises(ps.ExportError) as caught:
        ps.export(fn, floats(220, 220), dynamic_axes=("h, w",))
    model = ps.export(fn, floats(220, 220), **caught.value.suggestion.options)
    check(model, fn, [(floats(219, 221),), (floats(220, 220),)], compiles=1)


def test_repeat_refuses_counts_that_do_not_fit():
    def fn(x, counts):
        return ps.ops.repeat(x, counts, 6).sum()

    x, model = floats(3), ps.jit(fn, dynamic_axes=("n", "n"))
    assert_same(model(x, np.int32([0, 6, 0])), 6 * x[1])
    assert_same(model(x, np.int32([0, 0, 0])), np.float32(0))
    for counts in ([1, 5, 1], [-1, 2, 2], [2**31 - 1, 2**31 - 1, 4]):
        for f in (fn, model):
            with pytest.raises(ps.ShapeError, match="counts of repeat"):
                f(x, np.int32(counts))


def test_a_guard_on_a_product_with_the_gradient_of_concatenate(reloaded):
    def loss(x):
        y = jnp.concatenate([jnp.ones(1), x.ravel()]) ** 2
        return (2 * y if x.size == 15 else y).sum()

    fn, calls = jax.grad(loss), [(floats(*shape),) for shape in [(3, 5), (5, 3), (4, 4)]]
    options = {"dynamic_axes": ("h, w",), "buckets": [16]}
    for model in (reloaded(ps.export(fn, *calls[0], **options)), ps.jit(fn, **options)):
        check(model, fn, calls, compiles=2)


def test_a_size_that_divides_by_zero_only_at_its_bucket():
    def fn(x):
        return x[: x.size % 4 * 5].reshape(x.size % 4, -1)

    for model in (ps.export(fn, floats(19), **OPTIONS), ps.jit(fn, **OPTIONS)):
        check(model, fn, [(floats(19),), (floats(23),)], compiles=1)


def test_adaptive_pooling(reloaded):
    pool, calls = eqx.nn.AdaptiveAvgPool1d(4), [(floats(2, n),) for n in (19, 22, 27)]
    options = {"dynamic_axes": ({1: ps.Dim("n", min=4, max=32)},)}
    for model in (reloaded(ps.export(pool, *calls[0], **options)), ps.jit(pool, **options)):
        assert_same([model(*call) for call in calls], [pool(*call) for call in calls])
        assert model.stats.compiles <= 2


def test_an_empty_static_axis_of_integers():
    def fn(x):
        return x.astype("int32") + 1

    check(ps.export(fn, floats(2, 0, 4), dynamic_axes=("b, ...",)), fn, [(floats(3, 0, 4),)], 1)


def test_a_message_names_the_users_line_and_the_librarys_file(tmp_path, monkeypatch):
    package = tmp_path / "site-packages" / "shapely_things"
    package.mkdir(parents=True)
    (package / "norm.py").write_text("def norm(x):\n    return x / int(x.shape[0])\n")
    monkeypatch.syspath_prepend(package.parent)
    library = importlib.import_module("shapely_things.norm")
    monkeypatch.delitem(sys.modules, "shapely_things.norm")

    def fn(x):
        return library.norm(x)

    with pytest.raises(ps.ExportError) as caught:
        ps.export(fn, floats(2), dynamic_axes=("n",))
    assert caught.value.location == f"{line_of(fn, 'library')}, in shapely_things/norm.py:2"
    assert not any(suggestion.replace for suggestion in caught.value.suggestions)


@pytest.mark.parametrize(
    "expression",
    [
        "x / math.sqrt(len(x))",
        "x / float(len(x))",
        "x * np.arange(len(x))",
        "x * np.cos(np.arange(len(x)))",
        "x[: int(math.sqrt(len(x)))]",
        "x[: math.ceil(0.3 * len(x))]",
        "x[: int(0.5 * len(x))]",
    ],
)
def test_a_proposed_edit_works(expression, tmp_path):
    def make(text):
        path = tmp_path / f"edit{len(list(tmp_path.iterdir()))}.py"
        path.write_text(f"def fn(x):\n    return {text}\n")
        scope = {"np": np, "jnp": jnp, "math": math}
        exec(compile(path.read_text(), str(path), "exec"), scope)
        return scope["fn"]

    with pytest.raises(ps.ExportError) as caught:
        ps.export(make(expression), floats(6), dynamic_axes=("n",))
    fix, options = caught.value.suggestion, {"dynamic_axes": ("n",)}
    edited = expression.replace(*fix.replace) if fix.replace else expression
    model = ps.export(make(edited), floats(6), **options | fix.options)
    check(model, make(expression), [(floats(11),), (floats(13),)], compiles=1)
