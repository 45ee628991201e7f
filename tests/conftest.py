import gc
import os

import jax
import pytest

import polyshape as ps
from polyshape.bucketing import host
from tests import harness

# Most of the suite's time is LLVM optimising tiny programs. XLA's own passes all still run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Tracing makes many short-lived objects, and each full collection walks all of JAX's.
gc.set_threshold(100_000, 20, 100)
# Four devices, for the sharding tests.
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def poisoned_padding(monkeypatch):
    """In every test, padding holds NaN, infinities and extreme integers."""
    monkeypatch.setattr(host, "blank", harness.garbage)


@pytest.fixture(autouse=True, scope="module")
def fresh_caches():
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def encoder_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("shared") / "encoder.polyshape"
    harness.export_encoder().save(path)
    return path


@pytest.fixture
def reloaded(tmp_path):
    """Without promotion by default, so that each compile happens within the call that needs it."""

    def save_and_load(model, **options):
        model.save(tmp_path / "model.polyshape")
        return ps.load(tmp_path / "model.polyshape", **{"promote": False, **options})

    return save_and_load
