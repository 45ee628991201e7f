"""`ps.use_in_keras`, against Keras as it comes."""

import sys

import jax
import numpy as np
import pytest

import polyshape as ps
from examples.counting import count_compiles
from tests.harness import assert_same, floats, run_python
from tests.libraries import integers


@pytest.fixture
def keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    import keras
    from keras.src.backend.jax import trainer

    monkeypatch.setattr(trainer, "jit", trainer.jit)  # To be put back afterwards.
    return keras


def classifier(keras):
    layers = keras.layers
    return [
        layers.Embedding(9, 4, mask_zero=True),
        layers.Dropout(0.2),
        layers.GlobalAveragePooling1D(),
        layers.BatchNormalization(),
        layers.Dense(3),
    ]


def recurrent(keras):
    layers = keras.layers
    return [layers.Embedding(9, 4), layers.Conv1D(4, 3), layers.GRU(3), layers.Dense(3)]


def compiled(keras, layers, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers(keras)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1, 0.9), loss, metrics=["accuracy"], **options)
    return model


def batches(shapes):
    for rows, n in shapes:
        yield integers(8, rows, n) + 1, integers(3, rows, seed=n), abs(floats(rows))


def history(model, shapes):
    """All that a user would see, and the compiles of each call."""
    calls = [
        lambda: model.fit(batches(shapes), shuffle=False, verbose=0).history,
        lambda: model.evaluate(batches(shapes), verbose=0),
        lambda: model.predict(((x,) for x, _, _ in batches(shapes)), verbose=0),
    ]
    results, counts = [], []
    for call in calls:
        with count_compiles() as seen:
            results.append(call())
        counts.append(len(seen))
    results += [model.get_weights(), [v.numpy() for v in model.optimizer.variables]]
    return jax.tree.map(np.asarray, results), counts


def both(keras, layers, shapes, **options):
    """The compile counts of stock Keras and of ours, which must agree on all else."""
    history(compiled(keras, layers, **options), shapes[:2])  # Keras's eager ops compile here.
    expected, theirs = history(compiled(keras, layers, **options), shapes)
    ps.use_in_keras(buckets=[16], strict=True)
    actual, ours = history(compiled(keras, layers, **options), shapes)
    assert_same(actual, expected)
    return theirs, ours


@pytest.mark.long
def test_fit_evaluate_and_predict(keras):
    shapes = [(4, 9), (4, 12), (4, 16), (4, 5)]
    assert both(keras, classifier, shapes) == ([4, 4, 4], [2, 2, 2])


@pytest.mark.long
@pytest.mark.parametrize("layers", [classifier, pytest.param(recurrent, marks=pytest.mark.large)])
def test_batches_of_any_shape(keras, layers):
    shapes = [(4, 9), (3, 12), (7, 16), (2, 5), (16, 7)]
    assert both(keras, layers, shapes) == ([5, 5, 5], [2, 2, 2])


@pytest.mark.long
@pytest.mark.large
def test_several_steps_per_execution(keras):
    shapes = [(4, n) for n in (9, 9, 12, 12, 16, 16, 5, 5)]
    assert both(keras, classifier, shapes, steps_per_execution=2) == ([4, 4, 4], [2, 2, 2])


def test_it_can_be_undone(keras):
    from keras.src.backend.jax import trainer

    ps.use_in_keras()
    ps.use_in_keras(buckets=[8])
    assert trainer.jit is not jax.jit
    ps.use_in_keras(False)
    assert trainer.jit is jax.jit


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ([object()], {}, "enabled must be True or False"),
        ([], {"buckets": {"n": [8]}}, "cannot be a dict"),
        ([], {"buckets": "large"}, "large"),
    ],
)
def test_bad_options(args, options, message):
    with pytest.raises(ps.SpecError, match=message):
        ps.use_in_keras(*args, **options)


def test_another_back_end(keras, monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(ps.Error, match=r"(?s)runs on torch.*KERAS_BACKEND=jax"):
        ps.use_in_keras()


def test_a_keras_without_the_hook(keras, monkeypatch):
    monkeypatch.delattr("keras.src.backend.jax.trainer.jit")
    with pytest.raises(ps.Error, match=r"has no keras\.src\.backend\.jax\.trainer\.jit"):
        ps.use_in_keras()


def test_no_keras(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", None)
    with pytest.raises(ps.Error, match="not installed"):
        ps.use_in_keras()


@pytest.mark.long
def test_keras_is_imported_late_and_its_back_end_may_be_missing():
    code = """
import os, sys
import polyshape as ps
assert "keras" not in sys.modules
os.environ["KERAS_BACKEND"], sys.modules["tensorflow"] = "tensorflow", None
try:
    ps.use_in_keras()
except ps.Error as error:
    print(error)
"""
    assert "KERAS_BACKEND=jax" in run_python("-c", code)
