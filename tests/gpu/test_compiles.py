"""Every kind of program that polyshape makes compiles for an H100."""

import functools
import importlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.lib import cuda_versions

import polyshape as ps
from benchmarks.gpu_programs import contents, jitted, padded
from examples import demo, molecules, neighbours, train
from polyshape._model import method_of
from polyshape.artifact.reading import Artifact
from polyshape.generation import sampling, stacks
from polyshape.runtime import warmup
from polyshape.runtime.batching.steps import StepInstance
from tests.bucketing.op_cases import CASES
from tests.generation.decoders import DECODERS
from tests.generation.steps import STEPS
from tests.gpu import cudnn
from tests.harness import count_compiles, floats
from tests.ragged.test_ops import examples_of
from tests.runtime import test_meshes

pytestmark = [
    pytest.mark.gpu_compile,
    pytest.mark.filterwarnings("ignore:.*no promise of stability"),
]
LONG = pytest.mark.gpu_long
BOTH = ["cpu", "cuda"]
# XLA has no such op for a size that is known only at run time. docs/devices.md lists these.
ADD_LOOPS = {
    *(name for name in CASES if name.startswith(("pool_dynamic", "pool_adaptive"))),
    *"cumulative_grad_with_ties random_permutation".split(),
}
ADD_BRANCHES = {
    *"conv_dynamic_kernel conv_dynamic_kernel_wild cond_on_size".split(),
    *"svd_rows svd_columns svd_grad lstsq".split(),
}


def sample(names, step):
    return [pytest.param(n, marks=LONG if i % step else ()) for i, n in enumerate(names)]


@pytest.fixture(autouse=True)
def library_versions():
    """JAX asks for these while it lowers. The libraries themselves are needed only to run."""
    with cudnn.installed(), mock.patch.object(cuda_versions, "cusolver_get_version", lambda: 12000):
        yield


def compile_all(model, **options):
    """The model's executables, and a generator's if it is a step."""
    runner, before = method_of(model).runner, model.stats.compiles
    listed = warmup.with_steps(runner, **{"max_batch": None, "padded": False, **options})
    made = warmup.compile_all(runner, listed, False)
    assert model.stats.compiles - before == len(listed) > 0
    return made


@pytest.mark.filterwarnings("ignore::polyshape.FallbackWarning")
@pytest.mark.parametrize("name", sample(CASES, 8))
def test_an_op_beside_jits(name):
    case = CASES[name]
    with jax.enable_x64(case.x64):
        (sizes,) = case.points([(8, 8, 8)])
        args = case.draw(sizes)
        model = ps.export(case.fn, *args, platforms=BOTH, buckets=[8], **case.options)
        ours, theirs = contents(padded(model, sizes)), contents(jitted(case.fn, args))
    assert ours.transfers == 0
    assert (ours.loops > theirs.loops) == (name in ADD_LOOPS)
    assert ours.waiting_loops <= theirs.waiting_loops or name in {*ADD_LOOPS, "while_in_scan"}
    assert (ours.conditionals > theirs.conditionals) == (name in ADD_BRANCHES)
    assert ours.products == theirs.products
    assert ours.convolutions == theirs.convolutions or name in ADD_BRANCHES


@pytest.mark.parametrize("name", sample([n for n, case in CASES.items() if not case.exact], 32))
def test_an_op_under_vmap(name):
    case = CASES[name]
    with jax.enable_x64(case.x64):
        batch = ps.stack(*examples_of(case))
        if name == "binary":  # It checks a size, which under `jax.jit` takes a callback.
            model = ps.export(ps.vmap(case.fn), *batch, dynamic_axes={}, platforms=BOTH)
            compiled = padded(model, model.bind(*batch))
        else:
            compiled = jitted(ps.vmap(case.fn), batch)
    assert contents(compiled).transfers == 0


def test_a_training_step_on_a_ragged_batch_is_like_one_joined_by_hand():
    rng = np.random.default_rng(0)
    w, graphs = molecules.initial_weights(rng), [molecules.molecule(rng) for _ in range(32)]
    batch = ps.stack(graphs, molecules.AXES)
    ours = contents(jitted(jax.value_and_grad(molecules.mapped_loss), (w, batch)))
    by_hand = contents(
        jitted(jax.value_and_grad(molecules.joined_loss), (w, molecules.join(graphs)))
    )
    assert ours.products == by_hand.products
    assert (ours.loops, ours.conditionals, ours.transfers) == (0, 0, 0)


def test_batches_and_a_saved_gradient(tmp_path):
    params = {"words": floats(100, 32), "positions": floats(64, 32)}
    params["layers"] = [list(floats(4, 32, 32))]
    options = {"dynamic_axes": ("batch, seq",), "buckets": [8], "platforms": BOTH}
    model = ps.export(demo.encoder, np.zeros((2, 5), np.int32), params=params, **options)
    model.save(tmp_path / "m", vjp=True)
    loaded = ps.load(tmp_path / "m", device="h100")
    assert len(compile_all(loaded, max_batch=2)) == 3
    method = method_of(loaded)
    ((runner, _),) = method.backward.to_store(method.package.variants).values()
    (made,) = warmup.compile_all(runner, warmup.instances(runner), False).values()
    assert contents(made.compiled).conditionals == 0 and loaded.stats.compiles == 4


def shrinking(x):
    return jax.lax.while_loop(lambda x: len(x) > 2, lambda x: x[x > x.min()], x)


SELECTIONS = {
    "neighbours": (jax.value_and_grad(neighbours.energy), (5, 3)),
    "mask": (lambda x: jnp.sort(x[x > 0]).cumsum(), (5,)),
    "unique": (lambda x: jnp.unique(jnp.round(x), return_counts=True), (5,)),
    "branch": (lambda x: x[x > 0].max() if len(x[x > 0]) else x.min(), (5,)),
    "loop": (shrinking, (5,)),
}


@pytest.mark.parametrize("name", sample(SELECTIONS, 3))
def test_selections(name, reloaded):
    fn, shape = SELECTIONS[name]
    model = ps.export(fn, floats(*shape), dynamic_axes=([0],), buckets=[32], platforms=BOTH)
    made = compile_all(reloaded(model, device="h100"))
    assert not any(contents(each.compiled).transfers for each in made.values())


def test_a_sharded_model(reloaded):
    model = test_meshes.export(test_meshes.mesh_of(4), platforms=BOTH, buckets=[16])
    (made,) = compile_all(reloaded(model, device="h100")).values()
    text = made.compiled.as_text()
    assert "num_partitions=4" in text and "all-reduce" in text


@pytest.mark.parametrize("name", sample(STEPS, 5))
def test_a_generators_steps_update_their_stacks_in_place(name, reloaded):
    model = reloaded(STEPS[name].export(longest=30, platforms=BOTH), device="h100")
    made = compile_all(model, max_batch=2)
    steps = {i: each for i, each in made.items() if isinstance(i, StepInstance)}
    assert steps
    for instance, each in steps.items():
        state = sum(x.size * x.dtype.itemsize for x in instance.stacks)
        assert each.compiled.memory_analysis().alias_size_in_bytes == state
        assert contents(each.compiled).transfers == 0
    jax.clear_caches()
    stacks._zeros.cache_clear()
    with count_compiles() as seen:
        stacks.compile_copies(method_of(model).runner, [instance], [])
        sampling.compile_for(instance.logits, instance.logits_room)
    assert len(seen) >= 4


@LONG
@pytest.mark.parametrize("name", DECODERS)
def test_prefill_and_decode(name, reloaded):
    for model in DECODERS[name].export(platforms=BOTH, buckets=[32]).values():
        compile_all(reloaded(model, device="h100"), max_batch=2, padded=True)


@pytest.mark.parametrize("way", sample(cudnn.WAYS, 4))
def test_cudnn_attention_forward_and_backward(way):
    fn, args = functools.partial(cudnn.with_gradient, way=way), cudnn.arguments(4, 32, 64)
    model = ps.export(fn, *args, dynamic_axes=cudnn.AXES, platforms=["cuda"], strict=True)
    ours = functools.partial(padded, model, {"batch": 3, "t": 9, "s": 17})
    if jax.__version_info__ >= (0, 11):  # Its XLA has cuDNN build the kernel, which needs a driver.
        with pytest.raises(jax.errors.JaxRuntimeError, match="failed to resolve cuDNN support"):
            jitted(fn, args)
        with pytest.raises(ps.SpecError, match="only where there is a GPU"):
            ours()
        return
    calls = [line for line in ours().as_text().splitlines() if '="__cudnn$fmha' in line]
    assert len(calls) == 2 and all(
        '"mask_type":"PADDING' in line.replace(" ", "") for line in calls
    )


@LONG
def test_the_training_example():
    state, tokens = train.initial_state(train.LanguageModel()), np.zeros((8, 64), np.int32)
    model = ps.export(
        train.train_step, state, tokens, dynamic_axes={"tokens": {1: "n"}}, platforms=BOTH
    )
    ours, theirs = padded(model, {"n": 50}), jitted(train.train_step, (state, tokens))
    assert contents(ours)[:6] == contents(theirs)[:6]


@LONG
def test_the_example_of_an_ode():
    from examples import fit_ode

    series, axes = (floats(20), floats(20)), ("samples", "samples")
    model = ps.export(fit_ode.fit, *series, dynamic_axes=axes, buckets=[64], platforms=["cuda"])
    assert contents(padded(model, {"samples": 20})).transfers == 0


@LONG
@pytest.mark.parametrize("name", ["minilm", "resnet", "gpt2", "t5", "smollm"])
def test_the_examples_with_real_weights(name, tmp_path, monkeypatch):
    """The last executable of each method: a step's is that of a generator."""
    monkeypatch.setattr(ps, "export", functools.partial(ps.export, platforms=["cuda"]))
    path = tmp_path / "m"
    if name == "resnet":
        resnet, axes = importlib.import_module("examples.resnet.model"), ("b, h, w, 3",)
        options = {"params": resnet.load_params(), "buckets": {"b": [8], "h": [256], "w": [256]}}
        ps.export(resnet.classify, floats(1, 64, 64, 3), dynamic_axes=axes, **options).save(path)
    elif name == "smollm":
        path = importlib.import_module("examples.smollm.export").export(tmp_path)
    else:
        importlib.import_module(f"examples.{name}.export").export(path)
    for method in Artifact(path).packages:
        runner = method_of(ps.load(path, method=method, device="h100")).runner
        found = contents(runner.store.get(warmup.with_steps(runner, None, False)[-1]).compiled)
        assert found.products and (found.conditionals, found.loops, found.transfers) == (0, 0, 0)
