"""The models behind `tests/artifacts`, which every later release must open.

`python -m tests.golden` adds the files of the current format, with the oldest supported JAX
installed, and the list of its manifest's fields. It never overwrites one.
"""

import collections
import importlib
import pathlib
import typing

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

import polyshape as ps
from polyshape.artifact import codec, schema
from polyshape.artifact.container import FORMAT
from tests.generation import decoders
from tests.harness import floats, ids, kernels_for_anything
from tests.kernels.schedules import whole

WEIGHTS = {"w": floats(3, 2), "b": floats(2)}
TABLE = floats(400, 3)
LAYERS = [floats(3, 3, seed=i) for i in range(4)]
MATRICES = {"in": floats(3, 21), "out": floats(18, 7)}
NARROW = {"table": whole(50, 16, dtype="int8"), "taps": whole(16, 16, 3, dtype=jnp.bfloat16)}
GAIN = 2.0
Pair = collections.namedtuple("Pair", "left right")


def guarded(params, x):
    y = (x + TABLE.sum(0) / 400 + jnp.asarray(TABLE)[: x.shape[0]]) @ params["w"] + params["b"]
    return {"out": y.reshape(-1, 4, 2).max(1) if x.shape[0] % 4 == 0 else jax.nn.softmax(y, 0)}


def selected(x):
    return ps.ops.compress(x > 0, x), ps.ops.compress(x > 0, x).max()


def counted(x):
    if len(kept := x[x > 1]) == 0:
        return x
    return jnp.arange(40 * (x > 0).sum()) * kept.max()


def per_row_kernel(x):
    return jax.vmap(lambda row: jnp.convolve(row, row[:2]))(x)


def skip_zeros(x):
    return jnp.cumsum(x) * (len(x) > 0)


def stack(params, x):
    for w in params:
        x = jnp.tanh(x @ w) - x.mean(0)
    return x


def attention(params, x):
    q, k, v = jnp.split(jnp.tanh(x @ params["in"]), 3, axis=1)
    return jax.nn.standardize(jax.nn.softmax(q @ k.T) @ v) @ params["out"].T


def export_attention():
    with kernels_for_anything():
        return ps.export(attention, floats(2, 3), dynamic_axes=([0],), params=MATRICES)


def windows(params, x):
    """Narrow weights, a tied table, a convolution and a pooling, with a workspace between them."""
    table, taps = jnp.asarray(params["table"]) * 0.5, jnp.asarray(params["taps"]).astype("f")
    y = jax.lax.conv(table[x].T[None], taps, (2,), "SAME")
    y = jax.lax.reduce_window(jax.nn.relu(y), -jnp.inf, jax.lax.max, (1, 1, 2), (1, 1, 1), "SAME")
    return y[0].T @ table.T


def export_windows():
    with kernels_for_anything():
        return ps.export(windows, ids(3), dynamic_axes=([0],), params=NARROW)


def scaled(pair, mode, bias=None):
    return Pair(getattr(pair.left, mode)(0) * pair.right, bias)


def roots(x, k):
    checked = jax.lax.cond(x.min() < -9, lambda: jax.pure_callback(abs, x, x), lambda: x + 9)
    return jnp.sqrt(checked).sum() * jnp.arange(k)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


def heads(x):
    y = clipped(x)
    return jnp.sqrt(abs(x - 1)), (y * 0.75).sum(), y * 0.5


def activated(x, act):
    return act(x)


def scaled_by_gain(x):
    return x * GAIN


def path_of(name, version):
    return pathlib.Path(__file__).with_name("artifacts") / f"{name}.format{version}"


def _vectors(*sizes):
    return [(floats(n),) for n in sizes]


def _rows(*sizes):
    return [(floats(n, 3),) for n in sizes]


# The reference, how to export it, calls, and the compiles that they need.
MODELS = {
    "guarded": (
        lambda x: guarded(WEIGHTS, x),
        lambda: ps.export(guarded, floats(2, 3), dynamic_axes=([0],), params=WEIGHTS),
        _rows(5, 7, 8),
        2,
    ),
    "selected": (
        selected,
        lambda: ps.export(selected, floats(2), dynamic_axes=([0],)),
        _vectors(5, 7),
        1,
    ),
    "baked": (
        per_row_kernel,
        lambda: ps.export(per_row_kernel, floats(2, 3), dynamic_axes=([0],), buckets=[2, 8]),
        _rows(1, 5, 7),
        2,
    ),
    "vouched": (
        skip_zeros,
        lambda: ps.export(
            skip_zeros, floats(2), dynamic_axes=([0],), buckets=[8], pad_values={"x": 0}
        ),
        _vectors(5, 7),
        1,
    ),
    "rolled": (lambda x: stack(LAYERS, x), lambda: ps.load(path_of("rolled", 2)), _rows(5, 7), 1),
    "kernels": (lambda x: attention(MATRICES, x), export_attention, _rows(5, 7), 1),
    "windows": (lambda x: windows(NARROW, x), export_windows, [(ids(5),), (ids(8),)], 1),
    "structured": (
        scaled,
        lambda: ps.export(
            scaled,
            Pair(floats(2), floats()),
            "mean",
            dynamic_axes={"pair.left": [0]},
            static_argnames="mode",
        ),
        [(Pair(floats(n), floats()), "mean") for n in (5, 7)],
        1,
    ),
    "checked": (
        lambda x, k: roots(x, int(k)),
        lambda: ps.export(roots, floats(2), 2, dynamic_axes={"x": "n", "k": "g"}, buckets=[8]),
        [(floats(5), 3), (floats(7), 6)],
        1,
    ),
    "counted": (
        counted,
        lambda: ps.export(counted, floats(2), dynamic_axes=([0],), buckets=[8]),
        [(np.float32(x),) for x in ([2, -1, 3, 1], [1, 0, 1], [0, 5, 0])],
        3,
    ),
    "heads": (heads, lambda: ps.export(heads, floats(2), dynamic_axes=([0],)), _vectors(5, 7), 1),
    "activated": (
        activated,
        lambda: ps.export(
            activated, floats(2), scaled_by_gain, dynamic_axes={"x": [0]}, static_argnames="act"
        ),
        [(floats(n), scaled_by_gain) for n in (5, 7)],
        1,
    ),
}

FIRST_FORMAT = dict.fromkeys(MODELS, 1) | {"kernels": 3, "checked": 4, "heads": 4, "activated": 4}
FIRST_FORMAT |= {"windows": 5, "counted": 6}


def fields():
    """Each record that a manifest may hold, with its fields in order and their types."""
    records = {}

    def text(hint):
        if origin := typing.get_origin(hint):
            parts = [*map(text, typing.get_args(hint))]
            name = origin.__name__
            return " | ".join(parts) if "Union" in name else f"{name}[{', '.join(parts)}]"
        if not isinstance(hint, type):
            return "..." if hint is ... else repr(hint)
        name, is_struct = hint.__name__, issubclass(hint, msgspec.Struct)
        if name not in records and (is_struct or hasattr(hint, "_fields")):
            records[name] = ""
            hints = typing.get_type_hints(hint, include_extras=True)
            keys = hint.__struct_encode_fields__ if is_struct else hint._fields
            is_list = not is_struct or hint.__struct_config__.array_like
            lines = (f"  {key}: {text(t)}\n" for key, t in zip(keys, hints.values(), strict=True))
            records[name] = f"{name}{', as a list' if is_list else ''}\n{''.join(lines)}"
        return "None" if hint is type(None) else name

    text(codec.declared(schema.Manifest))
    return "\n".join(records.values())


def main():
    if not path_of("fields", FORMAT).exists():
        path_of("fields", FORMAT).write_text(fields())
    for name, (_, export, _, _) in MODELS.items():
        path = path_of(name, FORMAT)
        if not path.exists():
            export().save(path, vjp=name == "heads")
    if not path_of("generator", FORMAT).exists():
        with kernels_for_anything():
            ps.save(path_of("generator", FORMAT), decoders.ATTENTION.export())


if __name__ == "__main__":
    # A static function of `__main__` has no name by which another version of Python could know it.
    importlib.import_module("tests.golden").main()
