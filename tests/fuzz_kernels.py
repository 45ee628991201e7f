"""Random programs of the ops that the kernels take, compared with per-shape `jax.jit`.

Values branch and meet again, and are read through random views, which is what grouping has to get
right. A long run: `python -m tests.fuzz --kind groups --programs 2000`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import polyshape as ps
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
