"""Flax NNX, whose modules are mutable."""

import jax
import jax.numpy as jnp
import optax
import pytest

import polyshape as ps
from tests.harness import assert_same, check, count_compiles, floats

# NNX uses private names of JAX, and so lags behind its releases: Flax 0.12.12 cannot be imported
# with JAX 0.12.2. With the oldest supported JAX, which CI also runs, it must be there.
if jax.__version_info__ < (0, 11):
    from flax import nnx
else:
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Normalised(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(self.linear(x))


def call(module, x):
    return module(x)


def test_an_nnx_module_that_only_reads_its_state(reloaded):
    module = Normalised()
    module.eval()
    calls, options = [(floats(5, 3),), (floats(7, 3),)], {"dynamic_axes": {"x": [0]}}
    check(
        reloaded(ps.export(call, *calls[0], params=module, **options)),
        module.__call__,
        calls,
        compiles=1,
    )
    with_module = [(module, x) for (x,) in calls]
    check(reloaded(ps.export(call, *with_module[0], **options)), call, with_module, compiles=1)
    check(ps.jit(call, **options), call, with_module, compiles=1)


def test_an_export_never_loses_nnx_updates_and_the_recipe_works(reloaded):
    module, x, options = Normalised(), floats(5, 3), {"dynamic_axes": {"x": [0]}}
    for attempt in (
        lambda: ps.export(call, x, params=module, **options),
        lambda: ps.export(module, x, **options),
    ):
        with pytest.raises(ps.ExportError, match=r"nnx\.split"):
            attempt()

    graph, state = nnx.split(module)

    def step(state, x):
        merged = nnx.merge(graph, state)
        return merged(x), nnx.state(merged)

    check(
        reloaded(ps.export(step, state, x, **options)),
        step,
        [(state, x), (state, floats(7, 3))],
        compiles=1,
    )


def test_a_closed_over_nnx_module_is_not_silently_frozen():
    module = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    jitted = ps.jit(lambda x: module(x), dynamic_axes=([0],))
    assert_same(jitted(floats(5, 3)), module(floats(5, 3)))
    module.bias[...] += 1
    with pytest.raises(ps.ExportError, match="has changed"):
        jitted(floats(5, 3))


class Tied(nnx.Module):
    """It has statistics, a random stream, and one layer that it reaches by two paths."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = self.last = nnx.Linear(3, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(self.norm(jnp.tanh(self.first(x)))))


def train_step(model, optimizer, metrics, x):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x) ** 2))(model)
    optimizer.update(model, grads)
    metrics.update(values=loss)
    return loss


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: ps.jit(train_step, dynamic_axes={"x": [0]}),
        lambda: ps.jit(nnx.jit(train_step), dynamic_axes={"x": [0]}, donate_argnums=(0, 1)),
    ],
    ids=["in place of nnx.jit", "around nnx.jit, with donation"],
)
def test_the_usual_training_step_updates_in_place(wrap):
    def train(step):
        model, metrics, losses, counts = Tied(), nnx.metrics.Average(), [], []
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        kernel = model.first.kernel
        for n in 9, 12, 9:
            with count_compiles() as seen:
                losses.append(step(model, optimizer, metrics, floats(n, 3)))
            counts.append(len(seen))
        assert model.first is model.last and model.first.kernel is kernel
        return (losses, nnx.state((model, optimizer, metrics))), counts

    actual, counts = train(wrap())
    assert_same(actual, train(nnx.jit(train_step))[0])
    assert counts == [1, 0, 0]


def test_new_attributes_returned_objects_and_untouched_arrays():
    def fn(module, count, x):
        module.mean = nnx.Intermediate(x.mean())
        count[...] += x.shape[0]
        return module, module.linear(x)

    module, count, x = Normalised(), nnx.Variable(jnp.array(0)), floats(5, 3)
    kernel = module.linear.kernel.get_value()
    returned, y = ps.jit(fn, dynamic_axes={"x": [0]})(module, count, x)
    assert returned is module and module.linear.kernel.get_value() is kernel
    assert_same((y, module.mean[...], count[...]), (module.linear(x), x.mean(), jnp.array(5)))


def test_updates_under_nnx_transformations():
    def loss(module, x):
        return jnp.sum(module(x) ** 3)

    def results(jit):
        module, f, x = Normalised(), jit(loss), floats(5, 3)
        found = [nnx.grad(f)(module, x), nnx.jit(f)(module, x), nnx.state(module)]
        module.eval()  # Now it changes nothing, so a plain transformation may close over it.
        return *found, jax.grad(lambda x: (loss if jit is nnx.jit else f)(module, x))(x)

    assert_same(results(lambda f: ps.jit(f, dynamic_axes={"x": [0]})), results(nnx.jit))


def test_a_dynamic_axis_inside_a_module_and_warmup():
    class Log(nnx.Module):
        def __init__(self):
            self.rows = nnx.Cache(jnp.zeros(1))

        @ps.jit(dynamic_axes={"self.rows.value": {0: ps.Dim("n", max=8)}}, buckets=[8])
        def add(self, x):
            self.rows.set_value(jnp.append(self.rows[...], x + self.rows[...].mean()))

    log, expected = Log(), jnp.zeros(1)
    Log.add.warmup(log, 1.0)
    assert log.rows.shape == (1,) and Log.add.stats.compiles == 1
    for _ in range(3):
        log.add(1.0)
        expected = jnp.append(expected, 1 + expected.mean())
    assert_same(log.rows[...], expected)
    assert Log.add.stats.compiles == 1


def test_a_new_module_keeps_its_shared_variables_and_lowering_loses_no_update():
    made = ps.jit(lambda: Tied())()
    assert made.first is made.last
    assert_same(nnx.state(made), nnx.state(Tied()))
    with pytest.raises(ps.ExportError, match="update would be lost"):
        ps.jit(call).lower(Normalised(), floats(5, 3))


def test_a_trainer_may_hold_objects_that_change_but_not_use_them():
    class Trainer:
        def __init__(self):
            self.model, self.steps = Normalised(), nnx.Variable(jnp.array(0))
            self.step = ps.jit(self._step, dynamic_axes={"x": [0]})

        def _step(self, model, x):
            return model(x)

    trainer, reference, x = Trainer(), Normalised(), floats(5, 3)
    for _ in range(3):
        assert_same(trainer.step(trainer.model, x), reference(x))
        trainer.steps[...] += 1
    assert_same(nnx.state(trainer.model), nnx.state(reference))

    closing = ps.jit(lambda x: x * trainer.steps[...])
    assert_same(closing(x), 3 * x)
    trainer.steps[...] += 1
    with pytest.raises(ps.ExportError, match="has changed"):
        closing(x)
