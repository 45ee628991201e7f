import collections
import gc
import os
import weakref

import jax
import pytest

import polyshape as ps
from polyshape.bucketing import host
from polyshape.jitting import sharing
from tests import harness

# Most of the suite's time is LLVM optimising tiny programs. XLA's own passes all still run.
FLAGS = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # The older code generator, which compiles twice as fast.
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", FLAGS)
# Tracing makes many short-lived objects, and each full collection walks all of JAX's.
gc.set_threshold(100_000, 20, 100)
# Four devices, for the sharding tests.
jax.config.update("jax_num_cpu_devices", 4)


QUICK = {"test_artifact", "test_calls", "test_export", "test_jit", "test_pipeline", "test_runtime"}


def pytest_addoption(parser):
    parser.addoption("--rows", type=int, default=1, help="Of each table, take one row in so many.")


class Sampler:
    """Thins the tables that `-m` and `-k` have left. One of up to four rows stays whole."""

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        tables = collections.defaultdict(list)
        for item in items:
            tables[item.path, item.originalname].append(item)
        step = config.getoption("rows")
        taken = {x for rows in tables.values() for x in (rows[::step] if len(rows) > 4 else rows)}
        config.hook.pytest_deselected(items=[item for item in items if item not in taken])
        items[:] = [item for item in items if item in taken]


def pytest_configure(config):
    config.pluginmanager.register(Sampler())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the quick tier, and puts the tests of one op side by side to share their oracles."""
    for item in items:
        if item.path.stem in QUICK and not item.get_closest_marker("large"):
            item.add_marker(pytest.mark.quick)
    at = [i for i, item in enumerate(items) if item.path.stem == "test_padding"]
    by_case = sorted((items[i] for i in at), key=lambda item: item.callspec.params["name"])
    for i, item in zip(at, by_case, strict=True):
        items[i] = item


@pytest.fixture(autouse=True)
def poisoned_padding(monkeypatch):
    """In every test, padding holds NaN, infinities and extreme integers."""
    monkeypatch.setattr(host, "blank", harness.garbage)
    monkeypatch.setattr(host, "aligned", harness.garbage)


@pytest.fixture(autouse=True)
def own_executables(monkeypatch):
    """A test counts its own compiles, though an earlier one has wrapped the same function."""
    monkeypatch.setattr(sharing, "_living", weakref.WeakValueDictionary())


@pytest.fixture(autouse=True, scope="module")
def fresh_caches():
    yield
    jax.clear_caches()


@pytest.fixture
def quick_collections():
    """For code that collects garbage again and again. It need not walk what earlier tests left."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def encoder_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("shared") / "encoder.polyshape"
    harness.export_encoder().save(path)
    return path


@pytest.fixture(scope="session")
def text_files(tmp_path_factory):
    """A tiny decoder, and its tokenizer."""
    from tests.generation import decoders
    from tests.serving import texts

    folder = tmp_path_factory.mktemp("text")
    ps.save(folder / "tiny.polyshape", decoders.ATTENTION.export(buckets=[decoders.MAX]))
    return folder / "tiny.polyshape", texts.save(folder / "tokenizer.json", texts.tiny())


@pytest.fixture
def reloaded(tmp_path):
    """Saves a model and loads it with the defaults, so a larger bucket may answer for another."""

    def save_and_load(model, **options):
        model.save(tmp_path / "model.polyshape")
        return ps.load(tmp_path / "model.polyshape", **options)

    return save_and_load
