"""Saves models under one JAX, and runs them under another: `make test-versions`.

python -m tests.artifact.across_versions write FOLDER [STEP]   # Every STEP-th row of the op table.
python -m tests.artifact.across_versions read FOLDER
"""

import pathlib
import pickle
import sys
import traceback
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import polyshape as ps
from tests import golden
from tests.bucketing.op_cases import CASES
from tests.harness import assert_same, floats


def sharded():
    grid = np.reshape(jax.devices(), (2, 2))
    for name, mesh in (
        ("automatic_mesh", Mesh(grid, ("data", "model"))),
        ("explicit_mesh", jax.make_mesh((2, 2), ("data", "model"))),
    ):
        rows, w = NamedSharding(mesh, P("data")), floats(6, 4)

        def layer(w, x, rows=rows, is_automatic=name == "automatic_mesh"):
            y = jnp.tanh(x @ w)
            return jax.lax.with_sharding_constraint(y, rows) if is_automatic else y, y.mean(0)

        params = jax.device_put(w, NamedSharding(mesh, P(None, "model")))
        model = ps.export(
            layer, floats(4, 6), dynamic_axes=("n, 6",), params=params, in_shardings=(rows,)
        )
        y = jnp.tanh(floats(5, 6) @ w)
        yield name, model, (floats(5, 6),), (y, y.mean(0)), 1e-5


def models(step):
    """Each with its name, a call, what `jax.jit` gives for that here, and a tolerance."""
    yield from sharded()
    for name in ("kernels", "checked", "selected", "guarded"):
        fn, export, (args, *_), _ = golden.MODELS[name]
        yield name, export(), args, fn(*args), 1e-5
    for case in list(CASES.values())[::step]:
        with jax.enable_x64(case.x64):
            args = case.draw(case.points([(5, 3, 6, 2)])[0])
            model = ps.export(case.fn, *args, **case.options)
            yield f"op_{case.name}", model, args, jax.jit(case.fn)(*args), case.tolerance


def convert(x):
    """Between arrays and what a pickle keeps of them in any version."""
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(x)), str(jax.random.key_impl(x))
    return x if isinstance(x, int) else np.asarray(x)


def restore(x):
    return jax.random.wrap_key_data(x[0], impl=x[1]) if isinstance(x, tuple) else x


def write(folder, step="16"):
    folder.mkdir(parents=True, exist_ok=True)
    for name, model, args, expected, tolerance in models(int(step)):
        model.save(folder / f"{name}.polyshape", vjp=name == "guarded")
        kept = [*map(convert, args)], [*map(convert, jax.tree.leaves(expected))], tolerance
        (folder / f"{name}.call").write_bytes(pickle.dumps((*kept, jax.config.jax_enable_x64)))


def read(folder):
    calls, failed = sorted(folder.glob("*.call")), []
    for call in calls:
        args, expected, tolerance, x64 = pickle.loads(call.read_bytes())
        try:
            with jax.enable_x64(x64):
                model = ps.load(call.with_suffix(".polyshape"), promote=False)
                actual = jax.tree.leaves(model(*map(restore, args)))
                assert_same(actual, [*map(restore, expected)], tolerance)
        except Exception:
            print(call.stem, traceback.format_exc(limit=-1))
            failed.append(call.stem)
    print(f"JAX {jax.__version__} ran {len(calls) - len(failed)} of {len(calls)} files.")
    assert calls and not failed, failed


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    warnings.simplefilter("ignore", ps.FallbackWarning)  # Some rows of the table fall back.
    {"write": write, "read": read}[sys.argv[1]](pathlib.Path(sys.argv[2]), *sys.argv[3:])
