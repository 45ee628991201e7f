"""Models whose sizes have long formulas export at all, as one variant, and are right."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from polyshape.lowering import compat
from tests.harness import check, floats, strategies
from tests.programs import deep_cases
from tests.programs.deep_cases import CASES

QUICK = {"seven_convolutions"}
# A gather needs a trace of its own wherever one of the slices is empty.
VARIANTS = {"strided_slices": 3, "gradient_of_strided_slices": 3}
# Its Python takes 27 paths, and an export has a variant for each.
BRANCHING = {"unet_that_resizes", "gradient_of_unet_that_resizes"}
INTERNAL = re.compile(r"_plus\d|_minus\d|_div\d")


@pytest.fixture(autouse=True)
def no_solver(monkeypatch):
    """JAX's solver takes exponential time, so it must never run."""
    from jax._src.export import shape_poly_decision

    def fail(*_):
        pytest.fail("JAX's solver was asked for a bound")

    monkeypatch.setattr(
        shape_poly_decision._DecisionByElimination, "_bounds_for_sorted_terms", fail
    )


def options_of(case, bounded=False):
    """One bucket holds all the sizes of a case."""
    largest = max(map(max, case.sizes))
    limits = {"n": 480_000} if len(case.sizes[0]) == 1 else {"h": 4096, "w": 4096}
    dims = [ps.Dim(name, max=limit if bounded else None) for name, limit in limits.items()]
    buckets = ps.buckets.power_of_two(min=2 ** largest.bit_length())
    return {"dynamic_axes": (dict(enumerate(dims)),), "buckets": buckets}


@pytest.mark.parametrize(
    "name",
    [
        name
        if name in QUICK
        else pytest.param(name, marks=pytest.mark.large if i % 2 else pytest.mark.long)
        for i, name in enumerate(CASES)
        if name not in BRANCHING
    ],
)
def test_a_deep_model_is_one_padded_program(name, reloaded):
    case, calls = CASES[name], CASES[name].calls()
    model = ps.export(case.fn, *calls[-1], **options_of(case, bounded=name.startswith("gradient")))
    assert set(strategies(model).values()) == {"padded"}
    assert len(model.explain().variants) == VARIANTS.get(name, 1)
    check(reloaded(model), case.fn, calls, compiles=VARIANTS.get(name, 1), tolerance=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("name", ["seven_convolutions", "pyramid_joined", "unet_that_crops"])
def test_a_deep_model_under_jit(name):
    case = CASES[name]
    check(ps.jit(case.fn, **options_of(case, bounded=True)), case.fn, case.calls(), 1, 1e-4)


@pytest.mark.long
def test_jit_traces_only_the_paths_that_are_taken():
    case = CASES["unet_that_resizes"]
    calls = [(floats(h, w, 2),) for h, w in [(17, 30), (17, 21), (17, 32), (32, 32)]]
    check(ps.jit(case.fn, **options_of(case)), case.fn, calls, compiles=2, tolerance=1e-4)


@pytest.mark.long
def test_sizes_that_a_deep_model_cannot_take_are_refused():
    case = CASES["unet_that_pads"]
    model = ps.export(case.fn, *case.calls()[-1], **options_of(case))
    with pytest.raises(ps.ShapeError, match=r"(?s)cannot take h=3, w=9.*negative values"):
        model(floats(3, 9, 2))


@pytest.mark.large
def test_a_hundred_layers():
    def fn(x):
        for _ in range(100):
            x = deep_cases.conv(x, 3) + 1
        return x

    model = ps.export(fn, floats(300, 2), dynamic_axes=("n, 2",), buckets=[512])
    check(model, fn, [(floats(n, 2),) for n in (201, 300, 512)], compiles=1)


@pytest.mark.long
def test_a_hundred_dimensions():
    def fn(*arrays):
        return jnp.stack([x.mean() for x in arrays])

    calls = [[floats(1 + (i + shift) % 4) for i in range(100)] for shift in range(2)]
    model = ps.export(fn, *calls[0], dynamic_axes=tuple(f"n{i}" for i in range(100)), buckets=[4])
    check(model, fn, calls, compiles=1)


@pytest.mark.long
def test_a_formula_that_doubles_with_each_step_is_given_up():
    def fn(x):
        for _ in range(40):
            x = x[len(x) // 19 :]
        return x

    with pytest.raises(ps.ExportError, match=r"(?s)formula of a size is too long.*max="):
        ps.export(fn, floats(300), dynamic_axes=("n",))
    check(ps.jit(fn, dynamic_axes=("n",)), fn, [(floats(300),)], compiles=1)


def test_other_scopes_are_left_to_jax(monkeypatch):
    monkeypatch.undo()
    (n,) = jax.export.symbolic_shape("n")
    assert str(n // 2 // 2) == "floordiv(floordiv(n, 2), 2)"
    assert str(compat.Scope({"n": (1, 99)}).variable("n") // 2 // 2) == "floordiv(n, 4)"


def test_resizing_keeps_an_axis_whose_size_stays_and_needs_no_guard():
    def fn(x):
        return jax.image.resize(x.at[0].set(np.nan), (8, 3), "cubic")

    calls = [(floats(n, 2),) for n in (9, 8, 1, 16)]
    options = {"dynamic_axes": ("n, 2",), "buckets": [16]}
    for model in (ps.jit(fn, **options), ps.export(fn, *calls[0], **options)):
        check(model, fn, calls, compiles=1)


@pytest.mark.parametrize(
    ("dim", "fn", "shown"),
    [
        (ps.Dim("n", multiple_of=8), lambda x: x * int(len(x) + 1), "The size n + 1 is"),
        (ps.Dim("n", multiple_of=8), lambda x: x * int(len(x) // 8), "size floordiv(n, 8) is"),
        (ps.Dim("n", min=0), lambda x: x * int(2 * len(x)), "The size 2*n is"),
        (ps.Dim("n"), lambda x: x * int(x[x > 0].shape[0]), "The size <selected count> is"),
    ],
)
def test_an_export_names_no_variable_of_its_own(dim, fn, shown):
    with pytest.raises(ps.ExportError, match=re.escape(shown)) as caught:
        ps.export(fn, floats(8), dynamic_axes=({0: dim},))
    assert not INTERNAL.search(str(caught.value) + caught.value.reason)


def test_a_call_names_no_variable_of_its_own():
    axes = ({0: ps.Dim("n", multiple_of=8)},)
    model = ps.export(lambda x: jax.lax.top_k(x[x > 0], 2), floats(8), dynamic_axes=axes)
    with pytest.raises(ps.ShapeError, match="Where <selected count> <= 1"):
        model(-np.ones(8, np.float32))
    model = ps.export(lambda x: jnp.outer(x, x).ravel(), floats(8), dynamic_axes=axes)
    with pytest.raises(ps.ShapeError, match="past the int32 limit") as caught:
        model(floats(2**16))
    assert not INTERNAL.search(str(caught.value))


def merged(x):
    even = jnp.pad(x, [(0, n % 2) for n in x.shape])
    return even[::2, ::2] + even[1::2, 1::2]


def windowed(x):
    padded = jnp.pad(x, [(0, -n % 7) for n in x.shape])
    tiles = padded.reshape(padded.shape[0] // 7, 7, padded.shape[1] // 7, 7)
    centred = (tiles - tiles.mean((1, 3), keepdims=True)).reshape(padded.shape)
    return centred[: x.shape[0], : x.shape[1]]


def nearest_pyramid(x):
    levels = [
        x := jax.lax.reduce_window(x, 0.0, jax.lax.add, (3, 3), (2, 2), [(1, 1)] * 2)
        for _ in range(3)
    ]
    for level in levels[1::-1]:
        x = level + jax.image.resize(x, level.shape, "nearest")
    return x


@pytest.mark.long
@pytest.mark.parametrize(
    "fn", [lambda x: merged(merged(x)), lambda x: windowed(merged(windowed(x))), nearest_pyramid]
)
def test_stages_of_vision_models_export_with_no_bounds(fn):
    model = ps.export(fn, floats(40, 44), dynamic_axes=("h, w",), buckets=ps.buckets.linear(32))
    check(model, fn, [(floats(*shape),) for shape in [(2, 2), (5, 3), (17, 31)]], compiles=1)
