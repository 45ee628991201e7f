"""What else `jax.jit` offers: `jax.Ref` arguments, and the ways of the wrapped function itself."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polyshape as ps
from tests.harness import assert_same, check, count_compiles, floats


def centre(x):
    return x - x.mean(0)


def accumulate(total, x):
    total[...] += x.mean(0)
    return x * total[...]


def test_a_ref_does_not_stop_the_padding_of_other_arguments():
    jitted, plain = ps.jit(accumulate, dynamic_axes={"x": [0]}), jax.jit(accumulate)
    start = jnp.ones(3)
    ours, theirs = jax.new_ref(start), jax.new_ref(start)
    for n in 9, 12, 16:
        before, x = ours[...], floats(n, 3)
        copied = np.array(before)
        assert_same((jitted(ours, x), ours[...]), (plain(theirs, x), theirs[...]))
        assert_same((before, start), (copied, np.ones(3, "float32")))
    assert jitted.stats.compiles == 1


def test_refs_that_are_closed_over_aliased_or_transformed():
    total, x = jax.new_ref(jnp.zeros(3)), floats(5, 3)
    ps.jit(lambda x: accumulate(total, x), dynamic_axes=([0],))(x)
    assert_same(total[...], x.mean(0))
    with pytest.raises(ps.ShapeError, match=r"a and b are the same jax\.Ref"):
        ps.jit(lambda a, b: a[...] + b[...])(total, total)

    def loss(jit, x):
        return jit(accumulate)(jax.new_ref(jnp.ones(3)), x).sum()

    with pytest.warns(ps.FallbackWarning, match="Ref under a transformation"):
        assert_same(jax.grad(loss, 1)(ps.jit, x), jax.grad(loss, 1)(jax.jit, x))


def test_it_is_a_wrapped_function_with_the_attributes_of_the_original():
    def fn(x):
        """Its text."""
        return centre(x)

    fn.version, fn.stats = 3, "its own"
    jitted, x = ps.jit(fn, dynamic_axes=([0],)), floats(5, 3)
    assert isinstance(jitted, jax.stages.Wrapped)
    assert (jitted.version, jitted.__doc__, jitted.__wrapped__) == (3, "Its text.", fn)
    assert jitted.stats.compiles == 0
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), "float32")
    assert_same(jax.export.export(jitted)(spec).call(x), centre(x))

    jitted.note = ["set later"]
    copied = copy.deepcopy({"step": jitted})["step"]
    assert copied.note == jitted.note and copied.note is not jitted.note and copied.version == 3
    check(copied, centre, [(floats(5, 3),), (floats(6, 3),)], compiles=1)


def test_a_deep_copy_of_an_object_calls_the_copy():
    class Scaler:
        def __init__(self):
            self.factor = 2.0
            self.call = ps.jit(self.scale, dynamic_axes=([0],))

        def scale(self, x):
            return self.factor * x

    original = Scaler()
    copied = copy.deepcopy(original)
    copied.factor = 3.0
    assert_same((original.call(floats(5)), copied.call(floats(5))), (2 * floats(5), 3 * floats(5)))


@pytest.mark.parametrize("place", [np.asarray, lambda x: jax.device_put(x, jax.devices()[1])])
def test_after_warmup_nothing_compiles(place):
    def fn(x, scale):
        jax.debug.callback(ran.append, x)
        return centre(x) * scale if x.shape[0] > 5 else x

    ran = []
    jitted = ps.jit(fn, dynamic_axes={"x": {0: "n"}}, buckets=[8, 16])
    jitted.warmup(place(floats(7, 3)), scale=2.0)
    assert jitted.stats.compiles == 3 and not ran
    calls = [place(floats(n, 3)) for n in (1, 5, 6, 8, 9, 16)]
    with count_compiles() as seen:
        actual = [jitted(x, scale=3.0) for x in calls]
    assert not seen
    assert_same(actual, [centre(x) * 3 if len(x) > 5 else x for x in calls])


def test_warmup_needs_a_last_bucket():
    with pytest.raises(ps.SpecError, match="'n' has no max"):
        ps.jit(centre, dynamic_axes=("n",)).warmup(floats(3))


def pool(x, ids, k=3):
    return jax.nn.softmax(jax.ops.segment_sum(x, ids, num_segments=k)) / k


def test_a_python_int_is_a_dimension():
    jitted = ps.jit(pool, dynamic_axes={"x": "n", "ids": "n", "k": "g"}, buckets=[8])
    plain = jax.jit(pool, static_argnames="k")
    x, ids = floats(6), np.arange(6, dtype=np.int32)
    for more in (2,), (7,), (np.int64(5),), (2,), ():
        assert_same(jitted(x, ids, *more), plain(x, ids, *more))
    assert jitted.stats.compiles == 1
    for use in (
        lambda f: jax.grad(lambda x: f(x, ids, k=4)[0])(x),
        lambda f: jax.jit(lambda x: f(x, ids, 4))(x),
        lambda f: f.lower(x, ids, 4).compile()(x, ids),
        lambda f: ps.jit(lambda x: f(x, ids[: x.shape[0]], x.shape[0]), dynamic_axes=("n",))(x),
        jax.disable_jit()(lambda f: f(x, ids, 4)),
    ):
        assert_same(use(jitted), use(plain))
    with pytest.raises(ps.ShapeError, match="must be an int"):
        jitted(x, ids, 2.0)


def test_a_float0_argument():
    zeros = np.zeros(5, jax.dtypes.float0)
    result = ps.jit(lambda z: z, dynamic_axes=("n",))(zeros)
    assert (result.shape, result.dtype) == (zeros.shape, zeros.dtype)
