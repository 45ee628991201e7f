"""Models that run in the CPU kernels: what is taken, packed weights, files, buckets."""

import concurrent.futures
import dataclasses
import functools
import gc
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from polyshape._model import method_of
from polyshape.jitting import steady
from polyshape.kernels import library
from polyshape.kernels.grouping.schedule import Call
from polyshape.kernels.packing import Form
from polyshape.runtime.arrays.weights import Packed
from tests.harness import assert_same, check, floats, ids, kernels_for_anything
from tests.kernels.schedules import has_all_products, schedules, steps_of, variant_of, whole
from tests.lowering.test_refinement import assert_static
from tests.programs import fuzz, fuzz_kernels

H = 48
CALLS = [(floats(1, 1, H),), (floats(3, 7, H),)]
AXES = {"dynamic_axes": ("b, s, _",), "buckets": {"b": [4], "s": [8]}}


def weight(*shape, seed=0):
    return (floats(*shape, seed=seed) - 0.5) / np.float32(max(shape) ** 0.5)


def heads(x, count):
    return x.reshape(*x.shape[:2], count, -1)


def rotated(x, style):
    angles = jnp.arange(x.shape[1])[:, None, None] * 0.3 ** jnp.arange(x.shape[3] // 2)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if style == "interleaved":
        a, b = x[..., ::2], x[..., 1::2]
        return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)
    a, b = jnp.split(x, 2, -1)
    return x * jnp.tile(cos, 2) + jnp.concatenate([-b, a], -1) * jnp.tile(sin, 2)


def llama(style, p, x):
    normed = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    q, k, v = (heads(normed @ p[name].T, n) for name, n in (("q", 6), ("k", 2), ("v", 2)))
    q, k, v = rotated(q, style), *(jnp.repeat(y, 3, 2) for y in (rotated(k, style), v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf)
    x = x + jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape)
    return (jax.nn.silu(x @ p["gate"]) * (x @ p["up"])) @ p["down"]


LLAMA = {"q": weight(H, H), "k": weight(16, H), "v": weight(16, H, seed=1)}
LLAMA |= {"gate": weight(H, 70), "up": weight(H, 70, seed=1), "down": weight(70, H)}


def merged(p, x):
    return jax.nn.gelu(x.reshape(-1, H) @ p[0]).dot(p[1]).reshape(*x.shape[:2], -1)


def scanned(p, x):
    return lax.scan(lambda x, w: (jax.nn.standardize(x + x @ w[0] + w[1]), None), x, p)[0]


class FlaxBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += nn.MultiHeadAttention(3)(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        return nn.Dense(H)(nn.gelu(nn.Dense(33)(nn.RMSNorm()(x))))


def flax_block():
    return FlaxBlock().apply, jax.jit(FlaxBlock().init)(jax.random.key(0), *CALLS[0])


def equinox_block():
    key = jax.random.key(0)
    layers = (
        eqx.nn.MultiheadAttention(3, H, key=key),
        eqx.nn.LayerNorm(H),
        eqx.nn.Linear(H, 20, key=key),
    )
    arrays, rest = eqx.partition(layers, eqx.is_array)

    def one(arrays, x):
        attend, norm, linear = eqx.combine(arrays, rest)
        return jax.vmap(linear)(jax.vmap(norm)(x + attend(x, x, x)))

    return lambda p, x: jax.vmap(one, (None, 0))(p, x), arrays


# How to make a function and its weights; how many kernel calls it takes; how many are packed.
MODELS = {
    "rotary halves": (lambda: (functools.partial(llama, "halves"), LLAMA), 12, 6),
    "rotary interleaved": (lambda: (functools.partial(llama, "interleaved"), LLAMA), 10, 6),
    "merged rows": (lambda: (merged, [weight(H, 17), weight(17, 100)]), 2, 2),
    "stacked for a scan": (lambda: (scanned, (weight(3, H, H), weight(3, H))), 2, 1),
    "stacked for a loop": (lambda: (lambda p, x: jnp.tanh(x @ p[0]) @ p[1], weight(2, H, H)), 2, 1),
    "tied in both orientations": (lambda: (lambda p, x: x @ p @ p.T, weight(H, 32)), 2, 0),
    "also read plainly": (lambda: (lambda p, x: x @ p + p[0], weight(H, 32)), 1, 0),
    "flax": (flax_block, 9, 6),
    "equinox": (equinox_block, 5, 5),
}


@pytest.mark.parametrize("name", MODELS)
def test_what_the_kernels_take(name, reloaded):
    make, calls, packed = MODELS[name]
    fn, params = make()
    with kernels_for_anything(), schedules() as made:
        model = ps.export(fn, *CALLS[0], params=params, **AXES)
    variant = variant_of(model)
    steps = list(steps_of(made[0]))
    left = [step.eqn.primitive.name for step in steps if not isinstance(step, Call)]
    assert set(left).isdisjoint({"dot_general", "reduce_sum", "reduce_max", "exp", "tanh", "stack"})
    assert has_all_products(model)
    assert (len(steps) - len(left), len(variant.packed)) == (calls, packed), str(made[0])
    model = reloaded(model)
    check(model, functools.partial(fn, params), CALLS, compiles=1)
    assert_same(model.map(CALLS), [model(*call) for call in CALLS])


@pytest.mark.long
def test_keras_layers(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    import keras

    x = keras.Input((None, H))
    y = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(3, 16)(x, x))
    layers = keras.Model(x, keras.layers.Dense(40, "gelu")(y))

    def fn(x):
        return layers(x)

    with kernels_for_anything():
        model = ps.export(fn, *CALLS[1], **AXES)
    assert has_all_products(model) and len(variant_of(model).packed) == 5
    check(model, fn, CALLS, compiles=1)


def encoder(params, tokens):
    x = jnp.asarray(params["words"])[tokens]
    q, k, v = (heads(x @ w, 4) for w in params["qkv"])
    x = jax.nn.standardize(x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape))
    return (jax.nn.gelu(x @ params["up"]) @ params["down"]).mean(1)


def encoder_params(seed=0, width=256):
    return {
        "words": floats(50, width, seed=seed),
        "qkv": [weight(width, width, seed=seed + i) for i in range(3)],
        "up": weight(width, 4 * width, seed=seed),
        "down": weight(4 * width, width, seed=seed),
    }


PARAMS = encoder_params()
encode = functools.partial(encoder, PARAMS)
TOKENS = [(ids(1, 9),), (ids(2, 20),), (ids(2, 32),)]
LIMITS = ([ps.Dim("b", max=2), ps.Dim("s", min=9, max=32)],)


@pytest.fixture(scope="module")
def exported():
    options = {"params": PARAMS, "platforms": ["cuda", "cpu"]}
    return ps.export(encoder, *TOKENS[0], dynamic_axes=LIMITS, **options)


@pytest.fixture(scope="module")
def path(exported, tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "encoder.polyshape"
    exported.save(path, precompile=True, vjp=True)
    return path


@pytest.fixture
def unbuilt(monkeypatch):
    """As after an install with no compiler."""
    monkeypatch.setattr(library, "load", functools.cache(library.load.__wrapped__))
    monkeypatch.setattr(library, "__package__", "polyshape.lowering")


def test_a_heavy_model_gets_the_kernels_and_coarse_buckets_by_default(exported, path):
    isa = ps.capabilities()["cpu"]["kernels"]
    assert f"kernels: 100.0% of the arithmetic runs at true size ({isa})" in str(exported.explain())
    model = ps.load(path, on_miss="error")
    assert model.buckets() == [{"b": 2, "s": 32}]
    check(model, encode, TOKENS, compiles=0)
    chosen = ps.load(path, buckets={"s": [16, 32]}).explain().dims
    assert (str(chosen["s"].buckets), chosen["b"].buckets) == (
        "[16, 32]",
        ps.buckets.power_of_four(),
    )


@pytest.mark.parametrize("why", ["kernels=False", "they were not built"])
def test_the_same_file_runs_without_kernels_in_finer_buckets(why, path, request, tmp_path):
    if why != "kernels=False":
        request.getfixturevalue("unbuilt")
        assert ps.capabilities()["cpu"]["kernels"] is None
        assert why in ps.capabilities()["cpu"]["why_no_kernels"]
    with pytest.warns(ps.FallbackWarning, match="kernels 'on', not 'off'"):
        model = ps.load(path, promote=False, kernels=why != "kernels=False")
    assert f"kernels: not in use, as {why}" in str(model.explain())
    assert model.explain().kernel_share == 0 and len(model.buckets()) > 3
    check(model, encode, TOKENS[1:2], compiles=1)
    model.save(tmp_path / "again")
    request.getfixturevalue("monkeypatch").undo()
    assert ps.load(tmp_path / "again").buckets() == [{"b": 2, "s": 32}]


def test_modules_for_a_gpu_and_for_readers_are_plain(exported):
    for text in (
        variant_of(exported).main.module.text({"b": 2, "s": 32}, "cuda"),
        exported.specialize(b=2, s=20).stablehlo("cpu"),
    ):
        assert_static(text)
        assert "custom_call" not in text and text.count("dot_general") == 7


def held_bytes():
    gc.collect()
    return sum(x.nbytes for x in jax.live_arrays())


def test_weights_are_packed_once_and_held_once(exported, tmp_path):
    size = sum(x.nbytes for x in jax.tree.leaves(PARAMS))
    other = ps.export(lambda p, x: -encoder(p, x), *TOKENS[0], dynamic_axes=LIMITS, params=PARAMS)
    before = held_bytes()
    ps.save(tmp_path / "m", {"a": exported, "b": other})
    models = [ps.load(tmp_path / "m", method=name, promote=False) for name in "ab"]
    results = [[model(*TOKENS[0]), *model.map(TOKENS)] for model in models]
    assert_same(results[0], [-x for x in results[1]])
    assert size <= held_bytes() - before < 1.01 * size
    assert sum(isinstance(x, Packed) for x in method_of(models[0]).weights.params) == 5

    params = jax.device_put(encoder_params(seed=7))
    first, second = (model.with_params(params) for model in models)
    check(first, functools.partial(encoder, params), TOKENS[:1], compiles=0)
    assert method_of(first).weights.params[0] is method_of(second).weights.params[0]


def test_all_that_needs_plain_weights_gets_them(path):
    model, (tokens,) = ps.load(path), TOKENS[1]
    expected = jax.jit(encode)(tokens)
    exact = model.specialize(b=2, s=20)
    assert_same(exact.weights, jax.tree.leaves(PARAMS), 0)
    assert_same([exact(tokens), jax.jit(model)(tokens), model(tokens)], [expected] * 3)
    outer = ps.export(lambda x: model(x) @ PARAMS["up"], tokens, dynamic_axes=LIMITS)
    assert_same(outer(tokens), expected @ PARAMS["up"])
    gradients = [
        jax.grad(lambda p: jnp.sin(f(p)).sum())(PARAMS)  # noqa: B023
        for f in (lambda p: model.with_params(p)(tokens), jax.jit(lambda p: encoder(p, tokens)))
    ]
    assert_same(*gradients)


def test_variants_that_take_a_weight_in_different_forms(reloaded):
    def fn(w, x):
        return x @ w if x.shape[0] > 4 else x @ w.T if x.shape[0] > 2 else x + w[0]

    w = weight(H, H)
    with kernels_for_anything():
        model = ps.export(fn, floats(5, H), dynamic_axes=([0],), params=w, buckets=[8])
    forms = {variant.packed.get(0) for variant in method_of(model).package.variants}
    assert forms == {Form(H, H, (H * H,), (0,)), Form(H, H, (H, H), (1, 0)), None}
    check(reloaded(model), functools.partial(fn, w), [(floats(n, H),) for n in (1, 3, 6)], 3)


def test_a_constant_that_a_loop_also_holds_is_not_packed():
    w = weight(H, H)
    inner = jax.jit(lambda x: jnp.sort(x * w, axis=0).sum(0))

    def fn(x):
        return x @ w + inner(jnp.ones(H))

    with kernels_for_anything():
        model = ps.export(fn, floats(5, H), dynamic_axes=([0],))
    assert has_all_products(model) and not variant_of(model).packed
    check(model, fn, [(floats(5, H),)], compiles=1)


def test_a_file_that_is_wrong_about_packing_is_refused(exported, tmp_path):
    method = method_of(exported)
    variant = dataclasses.replace(variant_of(exported), packed={0: Form(7, 16, (112,), (0,))})
    method.runner.package, kept = (
        dataclasses.replace(method.package, variants=[variant]),
        method.package,
    )
    exported.save(tmp_path / "m")
    method.runner.package = kept
    with pytest.raises(ps.ArtifactError, match="the packed weights"):
        ps.load(tmp_path / "m")


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"precision": "highest"}, 1),
        ({"precision": lax.DotAlgorithmPreset.BF16_BF16_F32}, 0),
        ({"preferred_element_type": jnp.bfloat16}, 0),
    ],
)
def test_a_product_that_asks_for_less_precision_stays_with_xla(options, share):
    def fn(x):
        return jnp.matmul(x, PARAMS["up"], **options)

    jitted = ps.jit(fn, dynamic_axes=([0],))
    check(jitted, fn, [(floats(3, 256),)], compiles=1)
    assert jitted.explain().kernel_share == share


REWRITTEN = {
    "a causal mask": lambda y: (
        jax.nn.softmax(y @ y.T + ~jnp.tri(len(y), dtype=bool) * -jnp.inf) @ y
    ),
    "a mask on NaN": lambda y: (y > 0) * jnp.log(y) + jnp.argmax(y + (y > 1) * -jnp.inf),
    "a transposed mask": lambda y: (y > 0).astype(float).T * jnp.log(y.T),
    "a broadcast mask": lambda y: jnp.log(y) * (y[:, :1] > 0).astype(float),
    "a mask cast by a factor": lambda y: jnp.log(y) * ((y > 0) * 1.0),
    "a mask broadcast first": lambda y: jnp.log(y) * jnp.broadcast_to(y[:, :1] > 0, y.shape),
    "log of a squared exp": lambda y: jnp.log(jnp.exp(100 * y) ** 2),
    "the gradient of log of exp": jax.grad(lambda y: jnp.log(jnp.exp(200 * y)).sum()),
    "log of exp": lambda y: jnp.log(jnp.exp(200 * y)),
    "a quotient of exps": lambda y: jnp.exp(200 * y) / jnp.exp(200 * y + 1),
    "a product of exps": lambda y: jnp.exp(200 * y) * jnp.exp(1 - 200 * y),
    "the root of a square": lambda y: jnp.sqrt((1e25 * y) ** 2),
    "a sum of halves": lambda y: jnp.maximum(y, 3e38) * 0.5 + 0.5 * jnp.maximum(-y, 2e38),
    "a huge divisor": lambda y: jnp.maximum(y, 3e38) / 1e38,
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_nan_and_overflow_are_where_xlas_algebra_puts_them(name):
    def fn(x):
        return REWRITTEN[name](x @ np.eye(H, dtype="f"))

    jitted = ps.jit(fn, dynamic_axes=([0],))
    with kernels_for_anything():
        check(jitted, fn, [(floats(5, H),)], compiles=1, tolerance=1e-4)
    assert has_all_products(jitted)


def test_coarse_buckets_give_way_where_they_would_cost_memory_or_xlas_time():
    axes = ([ps.Dim("b", min=9, max=32), ps.Dim("s", min=100, max=192)],)
    model = ps.export(encoder, ids(9, 100), dynamic_axes=axes, params=PARAMS)
    listed = {tuple(sizes.values()) for sizes in model.buckets()}
    assert listed == {(32, 128), (16, 192), (32, 192)}

    axes = ([ps.Dim("b", max=2), ps.Dim("s", min=100, max=128)],)
    model = ps.export(encoder, ids(2, 100), dynamic_axes=axes, params=PARAMS)
    assert max(sizes.get("lanes", 0) for sizes in model.buckets(max_batch=32)) == 16

    def sorts(x):
        return jnp.argsort((x @ PARAMS["up"]) @ (x @ PARAMS["up"]).T)

    explanation = ps.export(sorts, floats(3, 256), dynamic_axes=("n, _",)).explain()
    assert explanation.kernel_share and explanation.dims["n"].buckets == ps.buckets.power_of_two()


def test_a_budget_takes_the_same_calls_as_without_kernels():
    options = {"dynamic_axes": ("b, s",), "buckets": {"b": ps.buckets.budget(64, per="s")}}
    for model in (ps.jit(encode, **options), ps.export(encode, *TOKENS[0], **options)):
        check(model, encode, [(ids(1, 40),)], compiles=1)
        assert has_all_products(model)


def test_an_empty_stack_of_weights():
    params = np.zeros((0, H, H), "f"), np.zeros((0, H), "f")
    with kernels_for_anything():
        model = ps.export(scanned, *CALLS[0], params=params, **AXES)
    check(model, functools.partial(scanned, params), CALLS, compiles=1)


def test_a_light_model_stays_with_xla():
    model = ps.export(lambda x: x.mT @ floats(4, 4), floats(1, 4, 5), dynamic_axes=([2],))
    explanation = model.explain()
    assert explanation.kernel_share == 0 and "too little" in explanation.kernels
    assert "kernels" not in str(explanation)


@pytest.mark.parametrize(
    ("dtype", "left"),
    [
        (jnp.float8_e4m3fn, "convert_element_type of float8_e4m3fn to float32"),
        (np.complex64, "dot_general of float32 and complex64 to complex64"),
    ],
)
def test_the_report_counts_and_names_what_xla_does(dtype, left):
    def fn(w, x):
        return x @ (w if dtype == np.complex64 else w.astype("f"))

    model = ps.export(fn, floats(3, 256), dynamic_axes=([0],), params=PARAMS["up"].astype(dtype))
    explanation = model.explain()
    # To convert a weight counts as 8 multiply-adds, and it meets 32 rows.
    assert explanation.kernel_share == (0 if dtype == np.complex64 else 32 / 40)
    assert list(explanation.left_to_xla) == [left] and f"left to XLA: {left}" in str(explanation)


def test_each_kernel_has_the_scope_of_its_product(reloaded):
    def fn(x):
        for name in ("up", "down"):
            with jax.named_scope(f"going_{name}"):
                x = x @ PARAMS[name]
            x = jnp.tanh(x)
        return x

    model = reloaded(ps.export(fn, floats(3, 256), dynamic_axes=([0],)))
    model(floats(3, 256))
    (entry,) = method_of(model).runner.store._memory.values()
    lines = entry.executable.compiled.as_text().splitlines()
    calls = [line for line in lines if "polyshape_kernel" in line and " custom-call(" in line]
    assert [re.search(r'op_name="[^"]*going_(\w+)', line)[1] for line in calls] == ["up", "down"]


def test_jit_packs_the_weights_that_come_again_and_only_those():
    def fn(params, x):
        return jnp.tanh(x @ params["up"]) @ params["down"]

    def packed():
        gc.collect()
        return sum(x is not None for x in steady._seen.values())

    jitted, x, before = ps.jit(fn, dynamic_axes=(None, [0])), floats(5, 256), packed()
    params = {"up": jnp.array(PARAMS["up"]), "down": PARAMS["down"].copy()}
    check(jitted, fn, [(params, x)], compiles=1)
    first = jitted(params, x)
    assert packed() == before + 1
    params["down"] *= 2
    np.testing.assert_array_equal(jitted(params, x), 2 * np.asarray(first))
    params["up"] = -params["up"]
    check(jitted, fn, [(params, x)] * 3, compiles=0)
    assert packed() == before + 1
    params["up"].delete()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        jitted(params, x)


def test_jit_notices_an_update_of_weights_that_share_numpys_memory():
    room = np.empty(256 * 1024 + 16, "f")
    shared = room[-room.ctypes.data % 64 // 4 :][: 256 * 1024].reshape(256, 1024)
    shared[...], x = PARAMS["up"], floats(3, 256)
    w, jitted = jnp.from_dlpack(shared, copy=False), ps.jit(jnp.matmul, dynamic_axes=([0], None))
    check(jitted, jnp.matmul, [(x, w)] * 3, compiles=1)
    shared *= 2
    assert w[0, 0] == 2 * PARAMS["up"][0, 0]
    check(jitted, jnp.matmul, [(x, w)] * 3, compiles=0)


def test_a_guard_that_makes_a_merged_axis_equal_to_one_of_its_parts():
    def fn(x):
        rows = x.reshape(-1) if x.size == H else x.reshape(-1, H)
        return rows @ LLAMA["q"]

    with kernels_for_anything():
        model = ps.export(fn, *CALLS[1], **AXES)
    check(model, fn, CALLS, compiles=2)


def test_lanes_keep_their_own_scales_and_offsets():
    def fn(q, x):
        a, b = x[0], x[-1]
        return jnp.maximum((x @ LLAMA["q"] + a - b) * a + b, 0), x @ (q * b)

    q, calls = whole(H, H, dtype=np.int8, most=1), [(floats(n, H) / 4,) for n in (3, 8, 1, 5)]
    with kernels_for_anything():
        model = ps.export(fn, *calls[0], dynamic_axes=([0],), params=q, buckets=[8])
    assert_same(model.map(calls), [jax.jit(fn)(q, *call) for call in calls])
    assert model.stats.compiles == 1 and has_all_products(model)


def test_arrays_between_kernels_take_no_room_in_xla_but_count_as_memory():
    def fn(x):
        return jnp.tanh(x @ PARAMS["up"]) @ PARAMS["down"]

    model = ps.export(fn, floats(3, 256), dynamic_axes=([0],), buckets=[4096])
    (footprint,), (entry,) = model.memory_plan(), method_of(model).runner.store._memory.values()
    between, ends = 4 * 4096 * 1024, 2 * 4 * (4096 * 256 + 256 * 1024)
    assert entry.executable.compiled.memory_analysis().temp_size_in_bytes < 4096
    assert 0 <= footprint[1] - between - ends < 4096
    calls = [(floats(n, 256),) for n in (1, 300, 7, 50) * 4]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = [*threads.map(lambda call: model(*call), calls)]
    assert_same(results, [jax.jit(fn)(*call) for call in calls])


def test_calls_that_share_a_workspace_in_a_loop_whose_results_go_unused():
    def body(x, _):
        hidden = jnp.tanh(start @ PARAMS["up"])  # The same at each step.
        return jnp.tanh(x + hidden @ PARAMS["down"]), jnp.sort(hidden @ PARAMS["up"].T)

    def fn(x):
        return lax.scan(body, x, length=4, unroll=2)[0]

    start = jnp.asarray(floats(1, 256))
    with kernels_for_anything(), schedules() as made:
        check(ps.jit(fn, dynamic_axes=([0],)), fn, [(floats(n, 256),) for n in (3, 4)], compiles=1)
    assert "sort" not in str(made[0])


def test_jit_trains_in_the_kernels_unless_told_not_to():
    step = jax.value_and_grad(lambda p, x: jnp.sin(encoder(p, x)).mean())
    calls = [(PARAMS, ids(2, 17)), (PARAMS, ids(2, 30))]
    for kernels in (True, False):
        jitted = ps.jit(step, dynamic_axes=(None, [1]), kernels=kernels)
        check(jitted, step, calls, compiles=1)
        assert jitted.explain().kernel_share == kernels


def test_a_gradient_stores_the_input_of_an_activation_and_recomputes_the_rest():
    def loss(w, x):
        return (jnp.tanh(jax.nn.gelu(x @ w[0]) @ w[1]) @ w[2]).sum()

    w, x = [weight(H, 70), weight(70, H), weight(H, H)], floats(5, H)
    with kernels_for_anything(), schedules() as made:
        model = ps.export(jax.grad(loss), x, dynamic_axes=([0],), params=w)
    first = next(step for step in made[0].steps if isinstance(step, Call))
    assert len(first.outputs) == 2
    check(model, functools.partial(jax.grad(loss), w), [(x,)], compiles=1)


@pytest.mark.parametrize("trace", ["auto", "concrete"])
def test_retraced_dimensions_run_in_the_kernels(trace):
    def fn(x):
        table = np.sin(np.arange(len(x)))[:, None].astype("f")
        return jax.nn.softmax((x * table + int(1.5 * len(x))) @ PARAMS["up"] / len(x))

    jitted = ps.jit(fn, dynamic_axes=([0],), trace=trace)
    check(jitted, fn, [(floats(n, 256),) for n in (9, 12, 15)], compiles=1)
    assert has_all_products(jitted)


def test_sharded_arguments_stay_with_xla():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    x = jax.device_put(floats(4, 256), jax.NamedSharding(mesh, jax.P("rows")))
    jitted = ps.jit(lambda x: x @ PARAMS["up"], dynamic_axes=([0],))
    assert_same(jitted(x), x @ PARAMS["up"])
    assert "one CPU device" in jitted.explain().kernels


def test_the_option_is_a_flag_and_a_function_may_have_an_argument_of_its_name():
    with pytest.raises(ps.SpecError, match="kernels must be True or False"):
        ps.jit(encode, kernels="no")
    model = ps.export(
        lambda x, kernels: x * kernels, floats(3), kernels=floats(), dynamic_axes=([0],)
    )
    assert_same(model(floats(5), kernels=np.float32(2)), floats(5) * 2)
    options = {"dynamic_axes": ([0],), "static_argnames": "kernels", "kernels": True}
    model = ps.export(lambda x, kernels=False: x * kernels, floats(3), **options)
    assert_same(model(floats(5), kernels=True), floats(5))


@pytest.mark.long
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.large] * (n % 2)) for n in range(16)]
)
def test_random_programs(seed):
    fuzz_kernels.check_groups(2 * seed)
    if seed < 8:
        fuzz.check_with_kernels(100 + seed)
