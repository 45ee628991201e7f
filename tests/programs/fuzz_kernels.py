"""Random programs of the ops that the kernels take, compared with per-shape `jax.jit`.

Values branch and meet again, and are read through random views, which is what grouping has to get
right. A long run: `python -m tests.programs.fuzz --kind groups --programs 2000`, or
`--kind ties` for programs that compare a value with itself.
"""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import polyshape as ps
from polyshape.kernels.grouping import work
from tests import harness

WIDTHS = (2, 6, 12, 17, 36, 66)
UNARY = (
    jnp.tanh,
    jax.nn.gelu,
    jax.nn.silu,
    jax.nn.elu,
    jax.nn.softplus,
    jnp.sin,
    lambda x: x / x.size,
    lambda x: jnp.where(x > 0.3, x, x**2 / 3),
    jax.nn.softmax,
    jax.nn.log_softmax,
    lambda x: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 0.1),
    lambda x: x - x.mean((-2, -1), keepdims=True),
    lambda x: x - x.mean(0),
    lambda x: x - jnp.tanh(x.sum(1, keepdims=True)) + x.mean((0, 1)),
    lambda x: x.max(-1, keepdims=True) / 2 - x,
    lambda x: x.sum(-1)[..., None] / x.shape[-1],
)


class Program:
    """Steps from arrays of rank 3, whose last axis is static, to more of them."""

    def __init__(self, seed, weights):
        self.rng = np.random.default_rng(seed)
        self.weights = weights

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def weight(self, *shape):
        """Some are used again, which decides whether they can be packed."""
        key = f"{shape} {self.rng.integers(3)}"
        if key not in self.weights:
            values = np.random.default_rng(len(self.weights)).normal(size=shape)
            self.weights[key] = (values / max(shape) ** 0.5).astype(np.float32)
        return jnp.asarray(self.weights[key])

    def unary(self, x, _):
        return self.pick(*UNARY)(x)

    def transposed(self, x, _):
        order = self.rng.permutation(3)
        return self.pick(*UNARY)(x.transpose(order)).transpose(np.argsort(order))

    def binary(self, x, others):
        y = self.pick(*(y for y in others if y.shape[:2] == x.shape[:2]))
        y = y if y.shape == x.shape else y[..., :1]
        return self.pick(jnp.add, jnp.subtract, lambda a, b: a * jnp.tanh(b))(x, y)

    def swap(self, x, _):
        return x.swapaxes(0, 1)

    def dense(self, x, _):
        k, n = x.shape[2], self.pick(*WIDTHS)
        return self.pick(
            lambda: x @ self.weight(k, n) + self.weight(n),
            lambda: x @ self.weight(n, k).T,
            lambda: jax.vmap(jax.vmap(self.weight(n, k).dot))(x),
            lambda: jnp.tanh(x.reshape(-1, k) @ self.weight(k, n)).reshape(*x.shape[:2], n),
            lambda: x @ self.weight(3, k, n)[1],
            lambda: x @ self.weight(k, n + 3)[:, 3:],
            lambda: jnp.einsum("abk,hkn->abhn", x, self.weight(2, k, n)).reshape(*x.shape[:2], -1),
            lambda: jnp.einsum("abk,khn->abhn", x, self.weight(k, 2, n)).sum(2),
        )()

    def scanned(self, x, _):
        stack = self.weight(3, x.shape[2], x.shape[2])
        layer = self.pick(lambda x, w: jnp.tanh(x @ w), lambda x, w: x @ w.T + w[0])
        return lax.scan(lambda x, w: (layer(x, w), None), x, stack, reverse=self.pick(False, True))[
            0
        ]

    def recurrent(self, x, _):
        w = self.weight(x.shape[2], x.shape[2])
        return lax.scan(lambda h, row: ((h := jnp.tanh(h @ w + row)), h), x[0], x)[1]

    def branch(self, x, _):
        w = self.weight(x.shape[2], x.shape[2])
        return lax.cond(jnp.asarray(x.shape[1]) % 2 == 0, lambda: x @ w, lambda: jax.nn.softmax(x))

    def attention(self, x, _):
        heads = self.pick(*(h for h in (1, 2, 3, 6) if x.shape[2] % h == 0))
        groups = self.pick(*(g for g in (1, 2, 3, 6) if heads % g == 0))
        q = x.reshape(*x.shape[:2], heads, -1)
        k, v = jnp.tanh(q[:, :, :groups]), q[:, :, heads - groups :]
        if self.pick(False, True):
            causal = self.pick(False, True)
            return jax.nn.dot_product_attention(q, k, v, is_causal=causal).reshape(x.shape)
        k, v = (jnp.repeat(y, heads // groups, 2).swapaxes(1, 2) for y in (k, v))
        scores = self.pick(jax.nn.softmax, jax.nn.sigmoid)(q.swapaxes(1, 2) @ k.mT / q.shape[3])
        return (scores @ v).swapaxes(1, 2).reshape(x.shape)

    def halves(self, x, _):
        half = x.shape[2] // 2
        if half == 0:
            return x
        a, b = self.pick(
            lambda: (x[..., :half], x[..., -half:]),
            lambda: (x[..., : 2 * half : 2], x[..., 1::2]),
            lambda: jnp.split(x[..., : 2 * half], 2, -1),
        )()
        return self.pick(
            lambda: jnp.concatenate([-b, a], -1),
            lambda: jnp.stack([a - b, a * jnp.tanh(b)], self.pick(2, 3)).reshape(*x.shape[:2], -1),
            lambda: jax.nn.silu(a) * jnp.tanh(b),
            lambda: jnp.tile(a, (1, 1, 2)) + 1,
        )()

    def gram(self, x, _):
        return x @ (jnp.einsum("abk,abn->kn", jnp.tanh(x), x) / x.size)

    STEPS = (unary, unary, transposed, binary, binary, swap, dense, dense, scanned, recurrent)
    STEPS += (branch, attention, halves, gram)

    def run(self, x):
        values = [x]
        for _ in range(self.rng.integers(3, 8)):
            source = self.pick(values[-1], values[-1], self.pick(*values))
            values.append(self.pick(*self.STEPS)(self, source, values))
        return values[-1], self.pick(*values)


def check_groups(seed):
    rng = np.random.default_rng([seed, 1])
    width, weights = int(rng.choice(WIDTHS)), {}
    sizes = ((3, 7), (1, 5), (int(rng.integers(1, 5)), int(rng.integers(1, 9))))
    calls = [(harness.floats(a, b, width),) for a, b in sizes]
    jax.eval_shape(Program(seed, weights).run, *calls[0])

    def fn(weights, x):
        def run(weights, x):
            return Program(seed, weights).run(x)

        if seed % 3:
            return run(weights, x)
        return jax.grad(lambda *a: sum(jnp.sin(y).mean() for y in run(*a)), (0, 1))(weights, x)

    options = {"buckets": {"a": [4], "b": [8]}, "dynamic_axes": {"x": "a, b, _"}, "strict": True}
    expected = [jax.jit(fn)(weights, *args) for args in calls]
    with harness.kernels_for_anything():
        if seed % 2:
            model = ps.jit(fn, **options)
            harness.assert_same([model(weights, *args) for args in calls], expected, 1e-4)
        else:
            model = ps.export(fn, *calls[0], params=weights, **options)
            harness.assert_same([model(*args) for args in calls], expected, 1e-4)
    assert 1 <= model.stats.compiles <= min(len(model.explain().variants), len(calls))
    if not seed % 2:
        harness.assert_same(model.map(calls), expected, 1e-4)


ELEMENTWISE = (
    jnp.exp,
    jnp.tanh,
    jax.nn.sigmoid,
    jax.nn.silu,
    jax.nn.softplus,
    jax.scipy.special.erf,
    lambda x: x / 0.7,
    lambda x: jnp.log(x * x + 1),
    lambda x: lax.rsqrt(jnp.abs(x) + 0.5),
    lambda x: jnp.exp(jnp.sin(x)),
)
ROWWISE = (jax.nn.softmax, jax.nn.log_softmax, lambda x: x / jnp.abs(x).sum(-1, keepdims=True))


def _with_custom_jvp(f, x):
    g = jax.custom_jvp(lambda x: f(x))
    g.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return g(x)


# Ways to write `f(x)` once more.
AGAIN = (
    lambda f, x: f(x),
    lambda f, x: jax.jit(lambda x: f(x))(x),
    _with_custom_jvp,
    lambda f, x: jax.checkpoint(lambda x: f(x))(x),
    lambda f, x: jax.vjp(f, x)[0],
    lambda f, x: f(x.swapaxes(0, 1)).swapaxes(0, 1),
    lambda f, x: f(x[:, ::-1])[:, ::-1],
    lambda f, x: lax.map(f, x),
    lambda f, x: lax.cond(x.min() < 1e9, f, lambda x: jnp.zeros_like(f(x)), x),
    lambda f, x: lax.while_loop(
        lambda c: c[0] < 1, lambda c: (c[0] + 1, f(c[2]), -c[2]), (0, jnp.zeros_like(f(x)), x)
    )[1],
)
# Ways to pick one element of each row.
PICKS = (
    lambda x: x.max(-1, keepdims=True),
    lambda x: x.min(-1, keepdims=True),
    lambda x: lax.top_k(x, 2)[0][..., 1:],
    lambda x: jnp.sort(x)[..., -2:-1],
    lambda x: jnp.take_along_axis(x, x.argmax(-1, keepdims=True), -1),
    lambda x: jnp.take_along_axis(x, jnp.argsort(x)[..., :1], -1),
    lambda x: x[..., 1:2],
)
# Ways to find it in its row again.
FINDS = (
    lambda x, picked: (x == picked).any(-1),
    lambda x, picked: (x >= picked).sum(-1) > (x > picked).sum(-1),
    lambda x, picked: jnp.abs(x - picked).min(-1) == 0,
    lambda x, picked: jnp.where(x >= picked, x, jnp.inf).min(-1) <= picked[..., 0],
)


class Ties(Program):
    """Picks an element from each row of a value, and later looks for it in that row.

    Near ties do not matter to the answer, which is true wherever the value has one rounding.
    """

    def function(self, width):
        """A function of rows, and whether it also takes any part of a row."""
        f, g = self.pick(*ELEMENTWISE), self.pick(*ELEMENTWISE, *ROWWISE, *ROWWISE)
        w = self.weight(width, self.pick(*WIDTHS))
        return self.pick(
            (f, True), (lambda x: f(jnp.tanh(x)), True), (g, False), (lambda x: g(x @ w), False)
        )

    def later(self, x):
        """Products come between, so that the value is one that is worth computing again."""
        y = x
        for _ in range(self.rng.integers(4)):
            y = jnp.tanh(y @ self.weight(y.shape[2], self.pick(*WIDTHS)))
        return y.mean(-1, keepdims=True)

    def tie(self, x):
        f, takes_parts = self.function(x.shape[2])
        pick, find, value = self.pick(*PICKS), self.pick(*FINDS), f(x)
        picked = f(pick(x)) if takes_parts and self.pick(False, True) else pick(value)
        other = self.later(x)
        if self.pick(False, True):
            value = self.pick(*AGAIN)(f, x)
        return find(value, picked), (value * other).sum(-1, keepdims=True) + x * other

    def gradient(self, x):
        """That of a maximum divides by the number of elements that equal it."""
        f, _ = self.function(x.shape[2])
        policy = self.pick(None, jax.checkpoint_policies.save_only_these_names("largest"))

        def loss(x):
            largest = checkpoint_name(f(x).max(-1, keepdims=True), "largest")
            return (jnp.sin(largest) * self.later(x)).sum()

        slope = jax.grad(self.pick(loss, jax.checkpoint(loss, policy=policy)))(x)
        return jnp.isfinite(slope).all(-1), x

    def run(self, x):
        found = []
        for _ in range(self.rng.integers(1, 4)):
            x = jnp.tanh(x) @ self.weight(x.shape[2], self.pick(*WIDTHS))
            result, x = self.pick(self.tie, self.tie, self.tie, self.gradient)(x)
            found.append(result)
        return found, x


def check_ties(seed):
    """Returns how many of the program's searches `jax.jit` gets right, and so were compared."""
    rng = np.random.default_rng([seed, 3])
    width, weights = int(rng.choice(WIDTHS)), {}
    calls = [(harness.floats(a, b, width),) for a, b in ((4, 7), (3, 5))]
    jax.eval_shape(Ties(seed, weights).run, *calls[0])

    def fn(weights, x):
        return Ties(seed, weights).run(x)

    # The faults are at the border between the kernels and XLA, so that is drawn too.
    limits = {"LEAST_IN_ALL": 0, "LEAST_SHARE": 0, "LEAST_PRODUCT": rng.choice([0, 4096])}
    limits |= {"LEAST_ELEMENTS": rng.choice([0, 256, 2048]), "LEAST_WIDTH": rng.choice([0, 8])}
    options = {"buckets": {"a": [4], "b": [8]}, "dynamic_axes": {"x": "a, b, _"}, "strict": True}
    with mock.patch.multiple(work, **limits):
        if seed % 2:
            model = ps.jit(fn, **options)
            results = [model(weights, *args) for args in calls]
        else:
            model = ps.export(fn, *calls[0], params=weights, **options)
            results = [model(*args) for args in calls]
    assert 1 <= model.stats.compiles <= min(len(model.explain().variants), len(calls))
    expected = [jax.jit(fn)(weights, *args) for args in calls]
    harness.assert_same([x for _, x in results], [x for _, x in expected], 1e-4)
    # XLA itself rounds some in two ways, such as a sum in a loop and outside it.
    sound = [i for i in range(len(results[0][0])) if all(found[i].all() for found, _ in expected)]
    for (found, _), i in itertools.product(results, sound):
        assert found[i].all(), f"search {i} misses in {np.sum(~found[i])} rows of {found[i].size}"
    return len(sound)
