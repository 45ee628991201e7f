"""Calls JAX's public functions at the sizes where they take shortcuts, and compares with `jax.jit`.

Each function is tried with the common kinds of arguments, and `OTHER_CALLS` has those that take
other kinds. `python -m tests.frontend.sweep [name ...]` prints what it finds.
"""

import ast
import collections
import contextlib
import importlib
import inspect
import sys
import typing
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import polyshape as ps
from polyshape.bucketing import host, survey
from polyshape.bucketing.rules.elementwise import ELEMENTWISE
from polyshape.frontend import frames
from polyshape.frontend.check.checker import Checker
from polyshape.frontend.symbolic import callsites, sites
from polyshape.frontend.symbolic.tracing import Failure
from tests import harness

MODULES = """
    numpy numpy.linalg numpy.fft nn nn.initializers lax lax.linalg image random scipy.special
    scipy.linalg scipy.signal scipy.fft scipy.ndimage scipy.integrate scipy.stats scipy.stats.norm
    scipy.stats.multivariate_normal scipy.stats.dirichlet scipy.stats.multinomial scipy.cluster.vq
""".split()
# They write files, print, change settings, or return what the buffer held.
LEFT_OUT = """
    load save savez fromfile set_printoptions printoptions array_repr array_str empty empty_like
    empty2 rng_uniform
""".split()
# The first is unremarkable. The others are 1, divide by 2, 8 or 16, or equal another argument.
SIZES = [(13, 11), (1, 1), (2, 8), (3, 3), (8, 2), (16, 16), (8, 1)]
AXES = ({0: "n"}, {0: "m"}, {0: "n"}, {0: "m"})
# What a function may consist of, with the making of its arguments, if it never looks at a size.
_PLUMBING = set("jit custom_jvp_call slice squeeze broadcast_in_dim convert_element_type".split())
_ONE = np.float32(1)
# Where `jax.jit` spreads NaN in one way at some shapes and in another at the rest, as
# docs/strategies.md lists, these get none.
NO_NAN = ("convolve", "correlate", "polymul")
KEY = "jax.random.key(0)"
# Of each kind, the first that a function takes is used. `x` has `n` rows, and `y` has `m`.
KINDS = [
    ["v", "i", "b"],
    ["x", "sq", "ix", "z"],
    ["x, axis=0", "ix, axis=0", "x, axes=(0,)", "x, 2, axis=0", "x, j, axis=0", "x, y, axis=0"],
    ["v, w", "i, j", "v, j", "x, y", "(x, y)", "v, w, w", "v, j, 0.5, inplace=False"],
    ["sq", "pd", "sq, v", "pd, v"],
    ["x.T"],
    ["v, v", "i, i", "v, v, v", "b, v, v", "i, v", "(v, v)", "sq, sq"],
    ["v, eight", "eight, v", "v, eight, eight", "x, eight[:3]"],
    ["v, 2", "x, 2", "i, 2", "sq, 2"],
    ["v, 8", "i, 8", "v, (8,)", "v, n=8", "v, size=8", "i, length=8"],
    ["v, m", "i, m", "v, (m,)"],
    ["n", "(n,)", "0, 1, n", "(n,), 1.0"],
    ["n, m", "(n, m)", "n, m=m"],
    [f"{KEY}, {rest}" for rest in ["(n,)", "v, (n,)", "(n,), 0, 9", "0.5, (n,)", "2.0, 3.0, (n,)"]],
    [f"{KEY}, {rest}" for rest in ["abs(v)", "n", "abs(v), abs(v)", "v, pd"]],
]
CONV = "x[None].mT, jnp.ones((2, 3, 3))"
OTHER_CALLS = [
    *(
        f"image.resize(x, {to}, {how!r})"
        for to in ("(8, 3)", "(m, 6)")
        for how in ("nearest", "cubic")
    ),
    "image.resize(x, (2 * n, 3), 'linear')",
    "image.scale_and_translate(x, (8, 3), (0,), jnp.ones(1) * 2, jnp.ones(1), 'linear')",
    *(
        f"numpy.pad(x, 2, {how!r})"
        for how in "edge reflect symmetric wrap mean linear_ramp".split()
    ),
    *(f"numpy.einsum({s!r}, x, y)" for s in ("ik,jk->ij", "ik,ik->k", "...k,...k")),
    "numpy.einsum('ik,jk,lk->il', x, y, x)",
    "numpy.take_along_axis(x, ix[:, :1] % 3, 1)",
    "numpy.take_along_axis(x, j[:, None], 0)",
    "numpy.put_along_axis(x, ix[:, :1] % 3, 0.0, 1, inplace=False)",
    "numpy.apply_along_axis(jnp.cumsum, 0, x)",
    "numpy.apply_over_axes(jnp.sum, x, [0])",
    "numpy.piecewise(v, [v > 0], [1.0, jnp.sin])",
    "numpy.select([v > 0, v < -1], [v, -v])",
    "numpy.choose(i % 2, [v, -v], mode='clip')",
    "numpy.histogramdd(x, 2)",
    "numpy.insert(v, 2, 0.0)",
    "numpy.moveaxis(z, 0, 2)",
    "numpy.swapaxes(x, 0, 1)",
    "numpy.reshape(x, (-1, 2))",
    "numpy.broadcast_to(v, (m, n))",
    "numpy.quantile(x, 0.3, 0)",
    "numpy.fromfunction(jnp.add, (n, m))",
    "numpy.arange(2, n, 3)",
    "numpy.vectorize(jnp.dot, signature='(k),(k)->()')(x, y)",
    "numpy.unpackbits(i.astype('uint8'), count=8)",
    "numpy.ravel_multi_index((i, i), (n, m), mode='clip')",
    "numpy.matmul(z, z.mT)",
    "numpy.matmul(z, y[..., None])",
    *(
        f"numpy.sin(x[{i}])"
        for i in ["1:", ":8", "::2", "1::2", "::-1", "-3:", "2", "-2", "j[0]", ":m"]
    ),
    *(f"numpy.sin(x.at[{i}].add(1))" for i in ["1:", ":8", "::2", "2", "j"]),
    "nn.dot_product_attention(z[None], z[None], z[None], is_causal=True)",
    "nn.dot_product_attention(z[None], z[None], z[None], local_window_size=2)",
    *(f"nn.initializers.{name}()({KEY}, (n, m))" for name in ("he_normal", "orthogonal")),
    *(f"lax.conv({CONV}, ({s},), {p!r})" for s in (1, 2) for p in ("SAME", "VALID")),
    "lax.conv_transpose(x[None], jnp.ones((3, 3, 2)), (2,), 'SAME')",
    "lax.conv_general_dilated_patches(x[None].mT, (2,), (2,), 'SAME')",
    *(f"lax.reduce_window(v, -np.inf, lax.max, (2,), (2,), {p!r})" for p in ("SAME", "VALID")),
    "lax.reduce(x, 1.0, lax.mul, (0,))",
    "lax.associative_scan(jnp.add, x)",
    "lax.scan(lambda c, r: (c + r, c), x[0], x, unroll=2)",
    "lax.map(jnp.sin, x, batch_size=8)",
    "lax.fori_loop(0, n, lambda k, c: c + x[k], x[0])",
    "lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * 2), (0, x))",
    "lax.cond(i[0] > 1, jnp.sin, jnp.cos, x)",
    "lax.switch(i[0], [jnp.sin, jnp.cos], x)",
    "lax.slice_in_dim(x, 1, n)",
    "lax.slice(v, (0,), (8,), (2,))",
    "lax.index_in_dim(x, 2)",
    "lax.dynamic_slice_in_dim(x, j[0], 2)",
    "lax.dynamic_index_in_dim(x, j[0])",
    "lax.dynamic_update_slice(x, y, (j[0], 0))",
    "lax.dynamic_update_index_in_dim(x, y[0], j[0], 0)",
    "lax.pad(v, 0.0, [(1, -2, 1)])",
    "lax.rev(x, (0,))",
    "lax.squeeze(x, (0,))",
    "lax.split(x, (1, n - 1))",
    "lax.concatenate([x, y], 0)",
    "lax.collapse(z, 0, 2)",
    "lax.broadcast_in_dim(v, (m, 2), (0,))",
    "lax.broadcasted_iota(int, (n, m), 0)",
    "lax.dot_general(x, y, (((1,), (1,)), ((), ())))",
    "lax.argmax(x, 0, np.int32)",
    "lax.bitcast_convert_type(x, np.uint8)",
    "lax.fft(v, lax.FftType.RFFT, (n,))",
    f"random.choice({KEY}, x, (2,), replace=False)",
    f"random.choice({KEY}, n, (m,), p=jax.nn.softmax(i))",
    f"random.categorical({KEY}, jnp.nan_to_num(x), 0)",
    "scipy.ndimage.map_coordinates(v, [w], 1, mode='mirror')",
    "scipy.signal.convolve(v, eight, 'same')",
    "scipy.signal.correlate(v, w, 'valid')",
    "scipy.signal.stft(v, nperseg=2)",
    "scipy.signal.welch(v, nperseg=2)",
]
# What JAX raises for arguments of a kind that a function does not take.
REFUSALS = (TypeError, ValueError, IndexError, AttributeError, AssertionError, NotImplementedError)
REFUSALS += (KeyError, NameError, ZeroDivisionError, OverflowError, RuntimeError)


def function(call, gradient=False):
    code = compile(f"jax.{call}", __file__, "eval")

    def fn(x, y, ix, j):
        n, m = len(x), len(y)
        made = {
            "v": lambda: x[:, 0],
            "w": lambda: y[:, 0],
            "i": lambda: ix[:, 0],
            "b": lambda: x[:, 0] > 0,
            "z": lambda: x[:, None] * jnp.array([[1.0], [2.0]]),
            "sq": lambda: x[:, :1] * x[:, 1] + 4 * jnp.eye(n),
            "pd": lambda: jnp.nan_to_num(x) @ jnp.nan_to_num(x).T + 4 * jnp.eye(n),
            "eight": lambda: jnp.arange(8.0),
        }
        scope = {"x": x, "y": y, "ix": ix, "j": j, "n": n, "m": m}
        scope |= {name: make() for name, make in made.items() if name in code.co_names}
        result = eval(code, {"jax": jax, "jnp": jnp, "lax": lax, "np": np, **scope})
        return [x for x in jax.tree.leaves(result) if isinstance(x, jax.Array)]

    def total(*args):
        return (
            sum(jnp.real(y).sum() for y in fn(*args) if jnp.issubdtype(y.dtype, np.inexact)) + 0.0
        )

    return jax.grad(total) if gradient else fn


def arguments(n, m, nan):
    x, y = harness.floats(n, 3), harness.floats(m, 3, seed=1)
    if nan:
        x[n // 2, 0] = np.nan
    return x, y, harness.ids(n, 3) % 5, harness.ids(m) % 3


def ops_of(fn, n=8, m=8):
    """The function's primitives. None if it refuses these sizes, or returns no array."""
    try:
        jaxpr = jax.make_jaxpr(fn)(*arguments(n, m, False))
    except REFUSALS:
        return None
    return {eqn.primitive.name for eqn in survey.equations(jaxpr)} if jaxpr.out_avals else None


def takes_some_sizes(fn):
    return any(ops_of(fn, *sizes) is not None for sizes in SIZES)


def names():
    found = []
    for name in MODULES:
        module = importlib.import_module(f"jax.{name}")
        for member, value in sorted(vars(module).items()):
            is_function = callable(value) and hasattr(value, "__name__")
            is_function = (
                is_function and not inspect.isclass(value) and not typing.get_origin(value)
            )
            if is_function and member[0].islower() and member not in LEFT_OUT:
                found.append(f"{name}.{member}")
    return found


def _fits(call):
    """Whether the function has parameters for these arguments."""
    node = ast.parse(call, mode="eval").body
    try:
        signature = inspect.signature(eval(f"jax.{ast.unparse(node.func)}"))
        signature.bind(*node.args, **{keyword.arg: None for keyword in node.keywords})
    except TypeError:
        return False
    return True


def _is_pointwise(ops):
    return bool(ops - _PLUMBING) and ops - _PLUMBING <= {*ELEMENTWISE}


def calls(name):
    """Each way to call a function, with whether its gradient is to be taken too."""
    found = {call: True for call in OTHER_CALLS if call.partition("(")[0] == name}
    for kind in [] if name == "numpy.histogramdd" else KINDS:  # It has 10 ** columns bins.
        options = filter(_fits, (f"{name}({given})" for given in kind))
        taken = ((call, ops_of(function(call))) for call in options)
        call, ops = next((pair for pair in taken if pair[1] is not None), (None, None))
        if call is not None and not found and _is_pointwise(ops):
            return {call: False}
        if call is not None:
            found.setdefault(call, not found)
    return found


class Findings:
    """What went wrong, which functions of JAX compared sizes, and which calls were retraced.

    Args:
        runs: Whether to compile and run. If not, each call is only traced with symbolic sizes.
    """

    def __init__(self, runs):
        self.faults, self.sites, self.retraced = [], collections.defaultdict(set), {}
        self.calls = 0
        self.examine = self._compare if runs else self._trace

    def sweep(self, name):
        harmless = sites.is_harmless

        def noted(frame):
            if not callsites.calls_a_cache(frames.acting(frame)):
                self.sites[sites.site(frame)].add(name)
            return harmless(frame)

        with (
            warnings.catch_warnings(action="ignore"),
            mock.patch.object(sites, "is_harmless", noted),
        ):
            for call, with_gradient in calls(name).items():
                self.examine(call, function(call))
                if with_gradient and ops_of(fn := function(call, gradient=True)) is not None:
                    self.examine(f"the gradient of {call}", fn)
                self.calls += 1
                if self.calls % 256 == 0:
                    jax.clear_caches()

    def _trace(self, call, fn):
        dispatcher = ps.jit(fn, dynamic_axes=AXES)._dispatcher
        op, _ = dispatcher._op(*dispatcher._cache.calls.find(arguments(8, 8, False), {}))
        for n, m in (SIZES[0], (8, 8), (1, 1)):
            sizes = {"n": n, "m": m}
            with contextlib.suppress(Failure):
                trace, _ = Checker(op.function, sizes, sizes).trace_at(sizes, {})
                return self._note(call, trace.fixed)

    def _compare(self, call, fn):
        """All sizes are in one bucket, so the later ones run a trace that was not checked there."""
        ours, reference = ps.jit(fn, dynamic_axes=AXES, buckets=[16]), jax.jit(fn)
        has_nan = not any(name in call for name in NO_NAN)
        for sizes in (sizes for sizes in SIZES if ops_of(fn, *sizes) is not None):
            for args in (arguments(*sizes, nan) for nan in {False, has_nan}):
                try:
                    expected = jax.block_until_ready(reference(*args))
                except NotImplementedError:  # It has no lowering for a CPU.
                    return
                try:
                    # The 1 sets the scale for a result that is all rounding.
                    harness.assert_same((ours(*args), _ONE), (expected, _ONE), 1e-3)
                except (*REFUSALS, ps.Error) as error:
                    return self.faults.append(
                        f"{call} at {sizes}: {' '.join(str(error).split())[:300]}"
                    )
        self._note(call, ours.explain().dims)

    def _note(self, call, reports):
        for report in reports.values():
            if "symbolic sizes give" in report.reason:
                self.retraced[call] = report.reason


def main(chosen):
    host.blank = harness.garbage
    found = Findings(runs=True)
    for name in names():
        if not chosen or any(map(name.startswith, chosen)):
            found.sweep(name)
    for site, users in sorted(found.sites.items(), key=str):
        print("compares:", site, len(users), sorted(users)[:3])
    for call, reason in found.retraced.items():
        print("retraced:", call, reason)
    print(*found.faults, f"{found.calls} calls, {len(found.faults)} faults", sep="\n")
    return bool(found.faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
