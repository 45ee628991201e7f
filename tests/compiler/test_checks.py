"""Callbacks in branches: an exported model raises exactly where `jax.jit` would run one."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import polyshape as ps
from tests.harness import assert_same, check, floats, line_of, strategies


def positive(x):
    return eqx.error_if(x, ~(x > 0), "x must be positive")


def logs(x):
    y = jnp.log(eqx.error_if(x, ~(x > 0), "x must be positive"))
    return eqx.branched_error_if(y, y > 5, (y > 9).astype(int).max(), ["large", "huge"]) * y.sum()


def good(n):
    return abs(floats(n)) + 0.1


def bad(n, value=-1):
    return np.append(good(n - 1), np.float32(value))


def export(fn, **options):
    return ps.export(fn, good(3), **{"dynamic_axes": ("n",), "buckets": [8], **options})


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("checks") / "logs.ps"
    export(logs).save(path, vjp=True)
    return path


def test_a_file_raises_with_the_line_and_the_message(path):
    model = ps.load(path, promote=False)
    check(model, logs, [(good(3),), (good(7),)], compiles=1)
    for value, message, line in [
        (-1, "positive", "log("),
        (1e3, "large", "huge"),
        (1e5, "huge", "huge"),
    ]:
        with pytest.raises(ps.CheckError, match=message) as raised:
            model(bad(5, value))
        assert raised.value.location == line_of(logs, line)
    assert model.stats.compiles == 1


def test_only_the_request_that_fails_gets_the_error(path):
    model = ps.load(path, promote=False)
    requests = [(good(3),), (bad(5),), (good(7),), (bad(2, 1e3),)]
    answers = model.map(requests, return_exceptions=True)
    assert model.stats.compiles == 1
    assert_same(answers[::2], [logs(good(3)), logs(good(7))])
    assert "positive" in str(answers[1]) and "large" in str(answers[3])
    with pytest.raises(ps.CheckError, match="Request 1: "):
        model.map(requests)


PATHS = {
    "on the device": lambda m: lambda x: m(jnp.asarray(x)),
    "padded": lambda m: lambda x: np.asarray(m.padded(x)),
    "specialized": lambda m: m.specialize(n=5),
    "exported again": lambda m: export(lambda x: m(x)),
    "exported under vmap": lambda m: (
        lambda x: ps.export(jax.vmap(m), np.stack([x, x]), dynamic_axes=("b, n",), buckets=[8])(
            np.stack([good(5), x])
        )[1]
    ),
    "vmap": lambda m: lambda x: jax.vmap(m)(np.stack([good(5), x]))[1],
}


@pytest.mark.parametrize("name", PATHS)
def test_every_path_raises(path, name):
    call = PATHS[name](ps.load(path))
    assert_same(call(good(5)), logs(good(5)))
    with pytest.raises(ps.CheckError, match="positive") as raised:
        call(bad(5))
    assert raised.value.location.startswith(line_of(logs, "log("))


@pytest.mark.parametrize("outer", [jax.jit, lambda f: ps.jit(f, dynamic_axes=("n",), buckets=[8])])
@pytest.mark.long
def test_an_outer_jit_raises_as_jax_does_for_a_callback(path, outer):
    model = ps.load(path)
    call = outer(lambda x: model(x) + 1)
    assert_same(call(good(5)), logs(good(5)) + 1)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=line_of(logs, "log(")):
        jax.block_until_ready(call(bad(5)))


@pytest.mark.long
def test_gradients(path):
    for model in (ps.load(path), export(logs)):
        gradient = jax.grad(lambda x, model=model: model(x).sum())
        expected = jax.jit(jax.grad(lambda x: logs(x).sum()))(good(5))
        assert_same([gradient(good(5)), jax.jit(gradient)(good(5))], [expected] * 2)
        with pytest.raises(ps.CheckError, match="positive"):
            gradient(bad(5))
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="positive") as raised:
            jax.block_until_ready(jax.jit(gradient)(bad(5)))
        assert f"at {line_of(logs, 'log(')}" in str(raised.value)


def doubled_past_ten(x):
    return lax.while_loop(lambda v: v < 10, lambda v: v * 2, x)


def solved(x):
    return lax.custom_linear_solve(lambda v: 2 * v, x, lambda _, b: positive(b) / 2)


PLACES = {
    "scan": lambda x: lax.scan(lambda c, v: (c + positive(v), c), 0.0, x, reverse=True),
    "loop body": lambda x: lax.while_loop(lambda v: v.min() < 9, lambda v: positive(v) * 2, x),
    "loop test": lambda x: lax.while_loop(lambda v: positive(v).min() < 9, lambda v: v * 2, x),
    "vmap": jax.vmap(positive),
    "loop under vmap": jax.vmap(
        lambda x: lax.while_loop(lambda v: v < 9, lambda v: positive(v) * 2, x)
    ),
    "before an endless loop": lambda x: jax.vmap(jax.jit(doubled_past_ten))(positive(x)),
    "nested branch": lambda x: lax.cond(x[0] > 0, positive, lambda x: positive(-x), x),
    "gradient": jax.grad(jax.checkpoint(lambda x: jnp.log(positive(x)).sum())),
    "used two steps later": lambda x: thrice(lambda a, b, c: (b, c, positive(c)), x, x, x),
    "linear solve": solved,
    "platform": lambda x: lax.platform_dependent(x, cpu=positive, default=jnp.sin),
    "with keys": lambda x: jax.random.normal(
        lax.cond(x[0] > 0, lambda: jax.random.key(positive(x).argmax()), lambda: jax.random.key(0))
    ),
    "retraced": lambda x: positive(x) * np.linspace(0, 1, len(x), dtype=np.float32),
}


@pytest.mark.long
@pytest.mark.parametrize("name", PLACES)
def test_a_check_anywhere(name):
    fn = PLACES[name]
    model = export(fn, dynamic_axes=({0: ps.Dim("n", min=2, max=8)},))
    check(model, fn, [(good(3),), (good(6),)], compiles=1)
    with pytest.raises(ps.CheckError, match="positive"):
        model(bad(5))
    first, second = model.map([(good(3),), (bad(5),)], return_exceptions=True)
    assert_same(first, jax.jit(fn)(good(3)))
    assert isinstance(second, ps.CheckError)


@pytest.mark.long
def test_a_check_beside_a_data_dependent_size():
    model = export(lambda x: ps.ops.compress(x > 1, positive(x)))
    assert_same(model(good(7)), good(7)[good(7) > 1])
    with pytest.raises(ps.CheckError, match="positive"):
        model(bad(5))


@pytest.mark.long
def test_rows_that_share_a_check():
    def scaled(x, scale):
        return x * positive(scale)

    model = ps.export(scaled, good(3), good(1), dynamic_axes={"x": "n"}, buckets=[8])
    first, second = model.map([(good(3), good(1)), (good(5), bad(1))], return_exceptions=True)
    assert_same(first, good(3) * good(1))
    assert isinstance(second, ps.CheckError) and model.stats.compiles == 1


def test_each_use_of_a_jitted_check_has_its_own_line():
    def twice(x):
        y = eqx.error_if(x, x < 0, "no")
        return eqx.error_if(y, y > 9, "no")

    model = export(twice)
    for value, line in [(-1, "x < 0"), (10, "y > 9")]:
        with pytest.raises(ps.CheckError, match=line_of(twice, line)):
            model(bad(5, value))


def thrice(body, *carry):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, *body(*c[1:])), (0, *carry))[1]


UNUSED = {
    "in a call": lambda x: jax.jit(lambda x: (positive(x), x + 1))(x)[1],
    "in a loop": lambda x: thrice(lambda a: [positive(a), a * 2][1:], x),
    "carried": lambda x: thrice(lambda a, b: (a * 2, positive(b)), x, x),
}


@pytest.mark.parametrize("name", UNUSED)
def test_a_check_whose_result_is_unused_is_dropped_as_by_jit(name):
    check(export(UNUSED[name]), UNUSED[name], [(bad(5),)], compiles=1)


def test_a_check_in_a_shard_map_is_refused():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("d",))

    def fn(x):
        return jax.shard_map(positive, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x)

    with pytest.raises(ps.ExportError, match="out of the shard_map") as raised:
        export(fn)
    assert raised.value.location.startswith(line_of(positive, "error_if"))


@pytest.mark.long
def test_padding_that_is_vouched_for_must_not_fail_a_check():
    def fn(x):
        return eqx.error_if(x, x == 0, "zero") * np.arange(len(x), dtype=np.float32)

    with pytest.raises(ps.ExportError, match=r"only the model raises.*zero"):
        export(fn, pad_values={"x": 0})


CALLBACKS = {
    "pure_callback": lambda x: jax.pure_callback(np.abs, x, x),
    "io_callback": lambda x: io_callback(np.abs, x, x, ordered=True),
    "debug_callback": lambda x: jax.debug.callback(print, x) or x,
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_any_callback_in_a_branch_is_a_check(name):
    def fn(x):
        return lax.cond(x.min() < 0, CALLBACKS[name], jnp.sqrt, x)

    model = export(fn)
    check(model, fn, [(good(5),)], compiles=1)
    assert strategies(model) == {"n": "padded"}
    with pytest.raises(ps.CheckError, match=f"a branch with a {name}"):
        model(bad(5))
    with pytest.raises(ps.ExportError, match="calls back into Python"):
        export(lambda x: CALLBACKS[name](fn(x)))


def test_a_stripped_callback_is_no_check():
    def fn(x):
        return lax.cond(x.max() > 9, CALLBACKS["debug_callback"], jnp.sqrt, positive(x))

    assert_same(export(fn, strip_debug=True)(bad(5, 10)), bad(5, 10))


def test_a_checkify_error_survives_a_file(reloaded):
    def logs(x):
        checkify.check(x[0] > 0, "{} is not positive, nor {name}", x[0], name=x[:2].sum())
        return jnp.log(x).mean()

    fn = checkify.checkify(logs, checkify.user_checks | checkify.float_checks)
    model = reloaded(ps.export(fn, floats(5), dynamic_axes=([ps.Dim("n", min=2)],)))
    messages = []
    for x in np.float32([[1, 2, 3, 4, 5], [-1, 2, 3, 4, 5], [1, -2, 3, 4, 5]]):
        (error, found), (expected, value) = model(x), jax.jit(fn)(x)
        assert_same(found, value)
        assert error.get() == expected.get()
        messages.append(error.get())
    assert len(set(messages)) == 3
    with pytest.raises(checkify.JaxRuntimeError, match="nan generated"):
        error.throw()
