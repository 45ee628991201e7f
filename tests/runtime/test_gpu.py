"""CUDA. The tests marked `gpu` skip without a device; `make test-gpu` runs them."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import polyshape as ps
from polyshape._compare import TF32_TOLERANCE, uses_tf32
from polyshape._model import method_of
from polyshape.bucketing import host
from polyshape.runtime.batching.steps import Steps
from tests.bucketing.op_cases import CASES, rnn
from tests.generation.decoders import ATTENTION, PARAMS, prompt
from tests.gpu import cudnn
from tests.harness import assert_same, check, encode, export_encoder, floats, ids, sentence
from tests.lowering.test_refinement import assert_refines_for_cuda, assert_static
from tests.runtime.test_padded import export_step, real, step

HAS_GPU = ps.capabilities()["cuda"]["available"]
BOTH = ["cpu", "cuda"]
NEEDS_GPU = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")


def gpu(test):
    return pytest.mark.gpu(NEEDS_GPU(test))


def tolerance_of(model, tolerance=1e-5):
    """Products have the precision that users get, which on a GPU may be TF32."""
    return max(tolerance, TF32_TOLERANCE * uses_tf32(method_of(model)))


def test_one_artifact_holds_both_platforms(reloaded):
    def fn(a, key):
        return jnp.linalg.solve(a, jax.random.normal(key, a.shape[:1])), jnp.linalg.cholesky(a)

    key, calls = jax.random.key(0), [(1 + np.eye(n, dtype=np.float32),) for n in (5, 7)]
    exported = ps.export(
        lambda a: fn(a, key), *calls[0], dynamic_axes=("n, n",), platforms=BOTH, buckets=[8]
    )
    model = reloaded(exported, device="cpu")
    assert_refines_for_cuda(model, {"n": 5})
    assert "cusolver" in model.specialize(n=3).stablehlo("cuda")
    check(model, lambda a: fn(a, key), calls, compiles=1)
    assert_refines_for_cuda(reloaded(export_step(platforms=BOTH)), {"n": 5})


def test_a_generators_step_refines_for_cuda(reloaded):
    steps = Steps(method_of(reloaded(ATTENTION.export(platforms=BOTH)["decode"])).runner, 4)
    instances = steps.instances()
    assert instances and all(each.program is each.variant.program("stepping") for each in instances)
    for each in instances:
        assert_static(each.program.body.text(each.capacities, "cuda"))


def test_a_device_of_another_platform_is_refused(reloaded):
    with pytest.raises(ps.ArtifactError, match="exported for cuda, not for cpu"):
        reloaded(export_encoder(platforms=["cuda"]), device="cpu")


@gpu
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.exact])
def test_ops_on_a_gpu(name, reloaded):
    case = CASES[name]
    with jax.enable_x64(case.x64):
        calls = [case.draw(point) for point in case.points([(7, 5, 8), (2, 3, 1)])]
        exported = ps.export(case.fn, *calls[0], platforms=BOTH, buckets=[8], **case.options)
        model = reloaded(exported, device="cuda")
        check(model, case.fn, calls, 1, tolerance_of(model, case.tolerance))


def ranked(x):
    return lax.top_k(x, 8), lax.top_k(x, 64), lax.top_k(x.astype(jnp.bfloat16), 8)


def segments(x):
    ids = jnp.arange(x.shape[0]) // 100
    return jax.ops.segment_sum(x, ids, 256, indices_are_sorted=True)


# Sizes at which XLA leaves its generic code: the axes, a shape, and the function.
LARGE = {
    "top_k": ("4, n", lambda n: (4, n), ranked),
    "radix_sort": ("n", lambda n: (4 * n,), lambda x: (jnp.sort(x), jnp.argsort(x))),
    "tree_reductions": ("n", lambda n: (4 * n,), lambda x: (x.mean(), x.argmax(), x.cumsum())),
    "sorted_scatter": ("n, 64", lambda n: (n, 64), segments),
    "fused_softmax": ("64, n", lambda n: (64, n), lambda x: jax.nn.softmax(x) @ x.T),
    "unrolled_scan": ("n, 4", lambda n: (n, 4), lambda x: rnn(x, jnp.eye(4) / 2, unroll=3)),
}


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.long),
        pytest.param("cuda", marks=[pytest.mark.gpu, NEEDS_GPU]),
    ],
)
@pytest.mark.parametrize("name", LARGE)
def test_sizes_that_reach_the_specialised_kernels(name, device, reloaded):
    axes, shape, fn = LARGE[name]
    calls = [(floats(*shape(n)),) for n in (1500, 9000, 16001)]
    bucket = max(shape(2**14))
    exported = ps.export(
        fn,
        *calls[0],
        dynamic_axes=(axes,),
        constraints=["n >= 64"],
        platforms=BOTH,
        buckets=[bucket],
    )
    model = reloaded(exported, device=device)
    check(model, fn, calls, 1, tolerance_of(model, 1e-4))


@gpu
def test_executables_map_and_memory_on_a_gpu(tmp_path):
    export_encoder(platforms=BOTH).save(tmp_path / "m", precompile=True, max_batch=4)
    model, calls = ps.load(tmp_path / "m", device="cuda"), [(ids(3, 5),), (ids(1, 7),)]
    check(model, encode, calls, 0, tolerance := tolerance_of(model))
    assert_same(model.map(calls, max_batch=4), [encode(*call) for call in calls], tolerance)
    assert ps.compare(model, sentence, inputs=calls).ok
    assert model.stats.compiles == 0 and all(row.bytes > 0 for row in model.memory_plan())
    with pytest.warns(ps.FallbackWarning, match="platform"):
        on_cpu = ps.load(tmp_path / "m", device="cpu", promote=False)
    report = ps.compare(on_cpu, sentence, inputs=calls)
    assert report.ok and report.compiles == 2


@gpu
def test_a_cache_stays_on_the_gpu(reloaded):
    model = reloaded(export_step(platforms=BOTH, donate_argnames="cache"), device="cuda")
    ours = theirs = floats(2, 1, 4), dict.fromkeys("kv", floats(2, 6, 4))
    ours = model.padded(*ours)
    with jax.transfer_guard_device_to_host("disallow"):
        for _ in range(4):
            ours = model.padded(*ours)
    for _ in range(5):
        theirs = step(*theirs)
    assert_same(real(ours), theirs, tolerance_of(model))
    assert ours[1]["k"].data.device.platform == "gpu"


@gpu
def test_a_stream_of_device_arrays_settles_on_the_gpu(reloaded, monkeypatch):
    model = reloaded(export_encoder(platforms=BOTH), device="cuda")
    calls = [(jnp.asarray(ids(*shape)),) for shape in ((3, 5), (1, 7), (2, 6))]
    for _ in range(300):
        model.map(calls), model(*calls[0])
    with monkeypatch.context() as patch, jax.transfer_guard_device_to_host("disallow"):
        patch.setattr(host, "own_transfers", contextlib.nullcontext)
        actual = [*model.map(calls), model(*calls[0])]
    assert_same(actual, [encode(*call) for call in (*calls, calls[0])], tolerance_of(model))


@gpu
@pytest.mark.parametrize("way", cudnn.WAYS)
def test_cudnn_attention_on_a_gpu(way):
    fn = functools.partial(cudnn.with_gradient, way=way)
    calls = [cudnn.arguments(*sizes) for sizes in ((3, 6, 10), (1, 2, 4))]
    check(ps.jit(fn, dynamic_axes=cudnn.AXES, buckets=[8], strict=True), fn, calls, 1, 4e-3)


@gpu
def test_a_generator_on_a_gpu(reloaded):
    models = {k: reloaded(m, device="cuda") for k, m in ATTENTION.export(platforms=BOTH).items()}
    prompts = [prompt(n) for n in (2, 9, 5, 14, 3)]
    with ps.Generator(**models, max_batch=4) as generator:
        generator.warmup()
        compiles = generator.stats.compiles
        actual = generator.generate([(ids,) for ids in prompts], max_tokens=9)
        assert generator.stats.compiles == compiles
    for given, tokens in zip(prompts, actual, strict=True):  # TF32 may break a near tie.
        logits, state = jax.jit(ATTENTION.prefill)(PARAMS, given)
        assert len(tokens) == 9
        for token in tokens:
            assert logits.max() - logits[0, token] <= TF32_TOLERANCE * abs(logits).max()
            logits, state = jax.jit(ATTENTION.decode)(PARAMS, np.int32([[token]]), state)
