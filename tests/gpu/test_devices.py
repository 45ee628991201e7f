"""`ps.load` for a device that can only be compiled for."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import polyshape as ps
from polyshape._compare import uses_tf32
from polyshape._model import method_of
from polyshape.artifact.container import Container
from polyshape.lowering import cards
from polyshape.serving.process import Server
from tests.generation.steps import ATTENTION
from tests.harness import ROOT, WEIGHTS, check, count_compiles, encode, export_encoder, floats, ids

pytestmark = pytest.mark.gpu_compile
BOTH = ["cpu", "cuda"]
FEW = {"batch": [4], "seq": [4, 8]}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpu") / "encoder.polyshape"
    export_encoder(platforms=BOTH, buckets=FEW).save(path, precompile=True)
    return path


def test_warmup_and_memory_plan_with_a_device_of_ones_own(file, tmp_path, monkeypatch):
    text = cards.description("h100")
    (device,) = topologies.get_topology_desc(
        "", "cuda", target_config=text, topology="1x1x1"
    ).devices
    read, seen = Container.read, []
    monkeypatch.setattr(Container, "read", lambda self, name: seen.append(name) or read(self, name))
    model = ps.load(file, device=device, cache_dir=tmp_path / "cache")
    with count_compiles() as compiles:
        model.warmup()
        plan = model.memory_plan()
    assert len(compiles) == model.stats.compiles == 2
    assert (
        [row.sizes for row in plan] == model.buckets() == [{"batch": 4, "seq": n} for n in (4, 8)]
    )
    weights = sum(x.nbytes for x in WEIGHTS.values())
    assert weights < plan[0].bytes < plan[1].bytes
    assert not [name for name in seen if name.startswith("weights")]
    assert not list(tmp_path.glob("cache/*"))


def test_jaxs_persistent_cache_gets_nothing(file, tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert command("memory", file, "--device", "h100", **settings).returncode == 0
    assert not list(tmp_path.glob("jax/*polyshape*"))


def test_whatever_would_run_is_refused(file, tmp_path):
    model, x = ps.load(file, device="h100"), ids(2, 3)
    ATTENTION.export(platforms=BOTH).save(tmp_path / "step")
    for attempt in (
        lambda: model(x),
        lambda: model(jnp.asarray(x)),
        lambda: model.padded(x),
        lambda: model.map([(x,), (x,)]),
        lambda: model.specialize(batch=2, seq=3)(x),
        lambda: model.with_params(WEIGHTS)(x),
        lambda: jax.vmap(model)(x[None]),
        lambda: jax.jit(model)(x),
        lambda: ps.compare(model, encode, inputs=[(x,)]),
        lambda: model.save(tmp_path / "m", precompile=True),
        lambda: Server(file, device="h100"),
        lambda: ps.Generator(ps.load(tmp_path / "step", device="h100")),
    ):
        with pytest.raises(ps.Error, match="'NVIDIA H100', a device that can only be compiled for"):
            attempt()
    assert model.stats.compiles == 0 and not (tmp_path / "m").exists()


def test_it_is_saved_again_with_its_weights(file, reloaded):
    check(reloaded(ps.load(file, device="h100")), encode, [(ids(3, 5),)], compiles=1)


def test_a_file_with_no_program_for_cuda_is_refused(reloaded):
    with pytest.raises(ps.ArtifactError, match="exported for cpu, not for cuda"):
        reloaded(export_encoder(), device="h100")


def test_buckets_past_a_memory_budget_are_named(file):
    least = ps.load(file, device="h100").memory_plan()[0]
    with pytest.warns(ps.FallbackWarning, match="1 of 2 buckets are left out.*seq=8"):
        assert ps.load(file, device="h100", memory_budget=least.bytes).memory_plan() == [least]


@pytest.mark.parametrize("card", cards.CARDS)
def test_each_card(card, reloaded):
    w = jax.ShapeDtypeStruct((256, 256), np.float32)
    options = {"dynamic_axes": ([0], None), "buckets": [256], "platforms": BOTH}
    model = reloaded(ps.export(lambda x, w: jnp.tanh(x @ w), w, w, **options), device=card)
    assert model.memory_plan()[0].bytes >= 3 * 4 * 256**2
    assert uses_tf32(method_of(model)) == (card != "t4")


@pytest.mark.parametrize(
    ("fn", "rounds"),
    [
        (lambda x: jnp.convolve(x, x[:1]), True),
        (lambda x: jnp.dot(x, x, precision="high"), True),
        (lambda x: jnp.dot(x, x, precision="TF32_TF32_F32"), True),
        (lambda x: jnp.dot(x, x, precision="F32_F32_F32"), False),
        (lambda x: jnp.dot(x, x, precision="highest"), False),
        (lambda x: jnp.dot(*[x.astype(jnp.bfloat16)] * 2), False),
        (lambda x: (x * x).sum(), False),
    ],
)
def test_which_products_may_be_tf32(fn, rounds, reloaded):
    model = ps.export(fn, floats(5), dynamic_axes=("n",), platforms=["cuda"])
    assert uses_tf32(method_of(reloaded(model, device="h100"))) == rounds


def command(*words, **settings):
    env = {k: v for k, v in os.environ.items() if k != "JAX_PLATFORMS"} | settings
    line = [sys.executable, "-m", "polyshape", *map(str, words)]
    return subprocess.run(line, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)


def test_the_command_says_which_buckets_fit(tmp_path):
    buckets = [1000, 60000, 70000]
    options = {"dynamic_axes": ("n",), "buckets": buckets, "platforms": BOTH}
    ps.export(lambda x: jnp.exp(x[:, None] - x), floats(5), **options).save(tmp_path / "m")
    done = command("memory", tmp_path / "m", "--device", "T4")
    assert done.stdout.splitlines() == [
        "main at n=1000: 3.8 MiB, fits",
        "main at n=60000: 13,733.1 MiB, fits if XLA_PYTHON_CLIENT_MEM_FRACTION is raised",
        "main at n=70000: 18,692.3 MiB, does not fit",
    ]
    assert done.returncode == 1 and "Traceback" not in done.stderr


def test_a_plugin_that_has_not_started_is_explained(file):
    done = command("run", file, "--device", "h100")
    assert done.returncode == 1 and "set JAX_PLATFORMS=cpu" in done.stderr
