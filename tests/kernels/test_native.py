"""The C++ kernel against XLA, with each instruction set that this processor has."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from polyshape.kernels import calls, library, packing, plan
from polyshape.kernels.plan import BufferView, Kept, KernelPlan, Role, RowInstruction, Stage, Window
from tests.harness import (
    ROOT,
    assert_as_accurate,
    assert_same,
    floats,
    garbage,
    kernels_for_anything,
    run_python,
)
from tests.kernels import native_runner
from tests.kernels.narrow import CODINGS, coded
from tests.programs import fuzz_kernels, fuzz_windows

# Around the edges of a vector, a panel, a tile, a task, a run of terms and a packed part.
AWKWARD = (1, 2, 5, 6, 7, 15, 16, 17, 33, 47, 48, 49, 63, 64, 65, 97, 130, 385)


_WINDOWS = 60 if native_runner.COMMAND else 8


def marked(cases, step):
    """All but every `step`-th case are long."""
    return [pytest.param(x, marks=[pytest.mark.long] * bool(i % step)) for i, x in enumerate(cases)]


def _has(isa):
    if native_runner.COMMAND:
        return native_runner.has(isa)
    best = library.instruction_set()
    found = library.load().polyshape_select_isa(isa.encode())
    library.load().polyshape_select_isa(best.encode())
    return found


@pytest.fixture(params=[isa for isa in native_runner.INSTRUCTION_SETS if _has(isa)])
def isa(request, monkeypatch):
    if native_runner.COMMAND:
        monkeypatch.setattr(calls, "call", functools.partial(native_runner.call, request.param))
        yield
        return
    best = library.instruction_set()
    library.load().polyshape_select_isa(request.param.encode())
    yield
    library.load().polyshape_select_isa(best.encode())


def run(plans, sizes, inputs, shape):
    text = plans if isinstance(plans, str) else plan.write(plans)[0]
    result = [jax.ShapeDtypeStruct(shape, np.float32)]
    call = jax.jit(lambda sizes, *inputs: calls.call(text, sizes, inputs, result))
    return np.asarray(call(np.array(sizes, np.int32), *inputs)[0])


def product_plan(k, n, transposed=False, packed=False):
    """(m, k) times (k, n), where m is the first true size."""
    none, first, second = (-1, 0), (0, 1), (1, 1)
    right = [none, first, second] if transposed else [none, second, first]
    views = [
        BufferView(0, (0, 0), [first, none, second]),
        BufferView(1, (0, 0), right, packed),
        BufferView(2, (0, 0), [first, second, none]),
    ]
    axes = [(Role.ROW, "m"), (Role.COLUMN, n), (Role.DEPTH, k)]
    return KernelPlan(axes, views, [RowInstruction("store", True, 0, 2)], left=0, right=1)


def padded(x, *shape):
    buffer = garbage(shape, x.dtype)
    buffer[*map(slice, x.shape)] = x
    return buffer


@pytest.mark.parametrize("seed", range(12))
def test_products_of_packed_and_plain_matrices_in_ragged_batches(isa, seed):
    rng = np.random.default_rng(seed)
    k, n = (int(size) for size in rng.choice(AWKWARD, 2))
    k, transposed, packed = 2400 if seed >= 10 else k, seed % 2 == 1, seed % 4 < 2
    rows = [*rng.choice(AWKWARD, 2), 0, 1]
    w, xs = floats(k, n), [floats(m, k, seed=i) for i, m in enumerate(rows)]
    stored = np.ascontiguousarray(w.T) if transposed else w
    if packed:
        form = packing.Form(k, n, stored.shape, (1, 0) if transposed else (0, 1))
        plain, stored = stored, packing.pack(stored, form)
        np.testing.assert_array_equal(packing.unpack(stored, form), plain)
    plans, most = [product_plan(k, n, transposed, packed)], max(rows)
    lanes = np.stack([padded(x, most, k) for x in xs])
    together = run(plans, [[m] for m in rows], [lanes, stored], (len(rows), most, n))
    for x, result in zip(xs, together, strict=True):
        assert_same(result[: len(x)], x @ w)
    # A row's result does not depend on the tile or the task that it falls in.
    alone = run(plans, [rows[0]], [xs[0], stored], (rows[0], n))
    np.testing.assert_array_equal(alone, together[0, : rows[0]])


def in_kernels(fn, axes, bucket):
    """`fn` under `ps.jit`, with a check that nothing but the kernel computes it."""
    jitted = ps.jit(fn, dynamic_axes=axes, buckets=[bucket])

    def call(*args):
        with kernels_for_anything():
            result = jitted(*args)
        assert jitted.explain().kernel_share and jitted.stats.compiles == 1
        return result

    return call


def rows(x, keep):
    centred = jnp.where(keep, x - x.mean(-1, keepdims=True), x.min(-1, keepdims=True))
    return jax.nn.softmax(centred), x.max(-1), (x > 0) ^ keep


SHAPED = {
    "rows": (rows, ("a, b", "a, b")),
    "both dynamic": (lambda x, y: jnp.tanh(x @ y.T / 8), ("a, b", "c, b")),
    "summed over rows": (lambda x, y: jnp.einsum("abk,abn->kn", x, y), ("a, b, 7", "a, b, 33")),
    "sums of outer axes": (lambda x: (x.sum(1), jnp.tanh(x.mean((0, 1)))), ("a, b, 33",)),
    "batched": (lambda x, y: jnp.einsum("bka,kbn->nab", x, y), ("3, b, a", "b, 3, c")),
    "attention": (
        lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True),
        ("2, a, 4, 17", "2, b, 2, 17", "2, b, 2, 17"),
    ),
    "attention with no keys": (
        lambda q, k: jax.nn.sigmoid(q @ k[1:].T) @ k[1:],
        ("a, 70", "b, 70"),
    ),
}


@functools.cache
def _calls(name):
    fn, axes = SHAPED[name]
    rng, found = np.random.default_rng(len(name)), []
    for point in [(2, 2, 2), (130, 130, 130), *rng.choice(AWKWARD[1:-1], (2, 3))]:
        sizes = dict(zip("abc", point, strict=True))
        shapes = [[int(sizes.get(s, s)) for s in each.split(", ")] for each in axes]
        args = [floats(*shape, seed=i) for i, shape in enumerate(shapes)]
        args = [args[0], args[1] > 0] if name == "rows" else args
        found.append((args, jax.jit(fn)(*args)))
    return found


@pytest.mark.parametrize("name", SHAPED)
def test_each_kind_of_kernel_at_awkward_sizes(isa, name):
    call = in_kernels(*SHAPED[name], 130)
    for args, expected in _calls(name):
        if name == "batched":  # Sums of 130 products, some of which cancel.
            exact = np.einsum("bka,kbn->nab", *args, dtype=np.float64)
            assert_as_accurate(call(*args), expected, exact)
        else:
            assert_same(call(*args), expected)


def test_long_rows(isa):
    def fn(q, k):
        return jax.nn.softmax(q @ k.T) @ k, jnp.tanh(k.T) * 2, (k.T * k.T).sum(-1)

    args = floats(7, 3), floats(5003, 3)
    assert_same(in_kernels(fn, ("a, 3", "b, 3"), 5003)(*args), jax.jit(fn)(*args))


SPECIAL = np.array([0, np.inf, np.nan, 1, 0.5, 88.7, 88.8, 104, 1e-30, 3e38, 9, 11, 0.625], "f")
FUNCTIONS = {
    "exp": (lax.exp, np.exp),
    "expm1": (lax.expm1, np.expm1),
    "log": (lax.log, np.log),
    "log1p": (lax.log1p, np.log1p),
    "tanh": (lax.tanh, np.tanh),
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
    "sqrt": (lax.sqrt, np.sqrt),
    "rsqrt": (lax.rsqrt, lambda x: x**-0.5),
    "cube": (lambda x: x**-3, lambda x: x**-3),
}


def test_functions_are_accurate_and_agree_with_xla_on_special_values(isa):
    from scipy import special

    functions = FUNCTIONS | {"erf": (lax.erf, special.erf), "erfc": (lax.erfc, special.erfc)}

    def fn(x):
        return {name: pair[0](x) for name, pair in functions.items()}

    call = in_kernels(fn, ("n",), 40_000)
    x = np.concatenate([np.geomspace(1e-12, 1e12, 10_000), np.linspace(0.001, 87, 10_000)])
    x = np.concatenate([x, -x]).astype(np.float32)
    for name, actual in call(x).items():
        with np.errstate(all="ignore"):
            exact = functions[name][1](x.astype(np.float64))
        normal = (abs(exact) > 1e-36) & (abs(exact) < 1e38)
        error = abs(np.asarray(actual)[normal] / exact[normal] - 1)
        # The rounding of x*x is magnified in erfc's tail, as it is under XLA.
        magnified = 1 + np.clip(x[normal], 0, None) ** 2 / 8 * (name == "erfc")
        assert (error / magnified).max() < 5e-7, name
    x = np.concatenate([SPECIAL, -SPECIAL])
    for name, (actual, expected) in jax.tree.map(lambda *p: p, call(x), jax.jit(fn)(x)).items():
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-37, err_msg=name)


def test_nan_infinities_and_signed_zeros_behave_as_under_xla(isa):
    def fn(x, y):
        pairs = [op(x, y) for op in (lax.max, lax.min, lax.div, lax.sub, lax.mul)]
        tests = [op(x, y) for op in (lax.eq, lax.ne, lax.lt, lax.ge)]
        rows = [op(jnp.where(x == y, x, -1.0), axis=1) for op in (jnp.max, jnp.min, jnp.sum)]
        return pairs, [*tests, jnp.isfinite(x), x.astype(bool)], rows, jnp.clip(x, -1, y)

    values = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 2, -2], np.float32)
    x, y = np.meshgrid(values, values)
    actual, expected = in_kernels(fn, ("a, b", "a, b"), 9)(x, y), jax.jit(fn)(x, y)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    for a, b in zip(actual[0], expected[0], strict=True):
        np.testing.assert_array_equal(np.signbit(a) | np.isnan(a), np.signbit(b) | np.isnan(b))

    attend, axes = SHAPED["attention"]
    call = in_kernels(attend, axes, 9)
    for i, bad in enumerate((np.nan, np.inf, np.inf)):
        args = [floats(2, 5, heads, 17) for heads in (4, 2, 2)]
        args[i][1, 3, 1, 2] = bad
        expected = jax.jit(attend)(*args)
        assert 0 < np.isfinite(expected).mean() < 1
        assert_same(call(*args), expected)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(1, 12, 2))
def test_random_groups(isa, seed):
    fuzz_kernels.check_groups(seed)


@pytest.mark.parametrize("name", marked(CODINGS, 6))
def test_narrow_weights_plain_and_packed(isa, name):
    fn, params, calls = coded(name)
    call, params = in_kernels(fn, (None, [0]), 64), jax.device_put(params)
    for (x,), expected in zip(calls, _expected(name), strict=True):
        for given in (jax.tree.map(np.asarray, params), params, params):
            assert_same(call(given, x), expected)


@functools.cache
def _expected(name):
    fn, params, calls = coded(name)
    return [jax.jit(fn)(params, x) for (x,) in calls]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_each_narrow_float_is_read_and_rounded_as_numpy_does(isa, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = wide / 2 + np.roll(wide, 1) / 2
        between = np.stack([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), wide * 1.001])
        call = in_kernels(lambda x, y: (-x.astype("f"), y.astype(dtype)), ("n", "4, n"), 2**16)
        read, rounded = call(every, between)
        np.testing.assert_array_equal(read, -wide)
        np.testing.assert_array_equal(np.float32(rounded), np.float32(between.astype(dtype)))


@pytest.mark.parametrize("seed", marked(range(0, 2 * _WINDOWS, 2), 4))
def test_random_windows(isa, seed):
    assert not fuzz_windows.check_windows(seed)


GOOD = product_plan(4, 16)
X, W = floats(3, 4), floats(4, 16)


def with_view(i, **changes):
    return GOOD._replace(
        views=[v._replace(**changes) if j == i else v for j, v in enumerate(GOOD.views)]
    )


PICK = with_view(0, moves=[(0, 1), (-1, 0), (-1, 0)])._replace(stage=Stage.PICK)
# Four taps down the first column of X, with a scale for each.
WINDOWED = GOOD._replace(
    axes=[*GOOD.axes, (Role.WINDOW, "m")],
    views=[
        BufferView(0, (0, 0), [(-1, 0)] * 3 + [(0, 1)]),
        *(view._replace(moves=[*view.moves, (-1, 0)]) for view in GOOD.views[1:]),
        BufferView(0, (0, 0), [(-1, 0), (-1, 0), (1, 1), (-1, 0)]),
    ],
    steps=[("mul", 3)],
    windows=[Window(1, 1, [1, 0, 1, 0])],
)

# A plan, the true sizes, the inputs, and what the error says.
INVALID = {
    "too many rows": (GOOD, [4], [X, W], "past the end"),
    "a negative size": (GOOD, [-1], [X, W], "negative"),
    "no size": (GOOD._replace(axes=[*GOOD.axes[:2], (Role.DEPTH, "k")]), [3], [X, W], "missing"),
    "a small operand": (GOOD, [3], [X, W[:3]], "past the end"),
    "a wrong rank": (GOOD, [3], [X, W[0]], "wrong rank"),
    "too few lanes": (GOOD, [[3], [3]], [X[None], W], "wrong rank"),
    "a late start": (with_view(1, starts=(1, 0)), [3], [X, W], "past the end"),
    "a long step": (with_view(0, moves=[(0, 2**31 - 1), (-1, 0), (1, 1)]), [3], [X, W], "past"),
    "no such buffer": (with_view(0, buffer=3), [3], [X, W], "malformed"),
    "an input is written": (with_view(2, buffer=1), [3], [X, W], "writes to an input"),
    "an axis is misused": (with_view(0, moves=[(0, 1), (1, 1), (1, 1)]), [3], [X, W], "misuses"),
    "half a product": (GOOD._replace(left=-1), [3], [X, W], "half a product"),
    "a packed matrix that is not all there": (
        with_view(1, is_packed=True, moves=[(-1, 0), (1, 1), (-1, 0)]),
        [3],
        [X, W[:3]],
        "not a whole matrix",
    ),
    "a register of another width": (
        GOOD._replace(program=[RowInstruction("neg", False, 0, 0)]),
        [3],
        [X, W],
        "misuses a register",
    ),
    "indices that are floats": (PICK, [3], [X, W], "not int32"),
    "a window with no axis": (
        GOOD._replace(windows=[Window(0, 1, [1] * 3)]),
        [3],
        [X, W],
        "misuses",
    ),
    "a window past its array": (WINDOWED, [4], [X, W], "past the end"),
    "a step that reads rows": (GOOD._replace(steps=[("mul", 0)]), [3], [X, W], "misuses"),
    "a step with no operand": (GOOD._replace(steps=[("mul", -1)]), [3], [X, W], "malformed"),
    "no ticket": (plan.write([GOOD], Kept([], [], True))[0], [3], [X, W], "ticket is missing"),
    "no such register": (
        GOOD._replace(program=[RowInstruction("add", True, 0, 0, 5)]),
        [3],
        [X, W],
        "malformed",
    ),
    "cut short": (plan.write([GOOD])[0][:-4], [3], [X, W], "malformed"),
    "a later version": ("3" + plan.write([GOOD])[0][1:], [3], [X, W], "another release"),
}


@pytest.mark.parametrize("name", INVALID)
def test_what_does_not_fit_is_refused(name, monkeypatch):
    if native_runner.COMMAND:
        monkeypatch.setattr(calls, "call", functools.partial(native_runner.call, "portable"))
    made, sizes, inputs, message = INVALID[name]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"cannot run: .*{message}"):
        run(made if isinstance(made, str) else [made], sizes, inputs, (3, 16))


@pytest.mark.long
def test_a_damaged_plan_is_refused_or_stays_in_bounds(monkeypatch):
    """Under the sanitizers, that is: here it can only show that the process lives."""
    if native_runner.COMMAND:
        monkeypatch.setattr(calls, "call", functools.partial(native_runner.call, "portable"))
    rng, outcomes = np.random.default_rng(0), set()
    pooling = WINDOWED._replace(stage=Stage.MAX)
    plans = [GOOD, product_plan(4, 16, packed=True), WINDOWED, pooling, PICK]
    for turn in range(2000 if native_runner.COMMAND else 120):
        made = plans[turn % len(plans)]
        x = X.astype(np.int32 if made is PICK else np.float32)
        w = W.astype(plan.TYPES[turn % len(plan.TYPES)])
        numbers = plan.write([made])[0].split()
        for i in rng.integers(1, len(numbers), rng.integers(1, 3)):
            numbers[i] = str(rng.choice([-2, -1, 0, 1, 2, 3, 4, 17]))
        try:
            outcomes.add(run(" ".join(numbers), [3], [x, w], (3, 16)).shape)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert "kernel cannot run" in str(error)
            outcomes.add("refused")
    assert outcomes == {(3, 16), "refused"}


def test_the_two_lists_of_instructions_agree():
    header = (ROOT / "polyshape/kernels/native/ops.h").read_text()
    header = header[header.index("enum class Op") :]
    spelled = [op.replace("select_n", "select").replace("_", "") for op in plan.OPS]
    assert [name.lower() for name in re.findall(r"^  k(\w+),", header, re.M)] == [*spelled, "count"]


ON_CORES = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, numpy as np, polyshape as ps
from tests.harness import floats
w = floats(200, 200) / 99
fn = ps.jit(lambda x: jax.nn.softmax(x @ w @ x.T) @ jax.nn.gelu(x @ w), dynamic_axes=("n, 200",))
print(hashlib.sha256(np.asarray(fn(floats(333, 200)))).hexdigest(), fn.explain().kernel_share)
"""


@pytest.mark.long
def test_results_do_not_depend_on_the_number_of_threads():
    one, all_of_them = (run_python("-c", ON_CORES, cores) for cores in (1, 64))
    assert one == all_of_them and one.endswith(" 1.0\n")
