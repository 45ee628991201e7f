"""Random Python on sizes, compared with `jax.jit`: `python -m tests.programs.fuzz_python`.

A program computes a few values from its input's sizes, and uses them in numbers, branches and
shapes. Whatever `jax.jit` answers, `ps.jit` and a saved export must answer too.
"""

import collections
import functools
import linecache
import math
import multiprocessing
import os
import random
import re
import tempfile
import traceback
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import polyshape as ps
from polyshape.bucketing import host
from tests import harness

MOST = 16
# `I`, `F` and `B` stand for an int, a float and a bool; `K` and `C` for a small int and float.
GRAMMAR = {
    "I": """
        n | n | m | len(x) | x.size | K | (I + I) | (I - I) | (I * K) | (I * I) | (I // K) | (I % K)
        | (I // -K) | (K * 7 // I) | (I % I) | -I | abs(I) | min(I, I) | max(I, K) | divmod(I, K)[1]
        | (n * 1000003 ** 2 % 97) | (n * m * 65537 * 4099 % 89) | (I ** 2 % 11) | (2 ** n % 13)
        | (-1) ** n | pow(n, 3, 7) | (I >> 1) | (I & 3) | (1 << n % 4) | ~I | n.bit_length()
        | int(F) | int(I) | round(F) | round(I) | math.floor(F) | math.ceil(F) | math.ceil(I / K)
        | math.floor(I / K) | math.trunc(F) | math.gcd(I, 12) | math.isqrt(abs(I)) | math.prod(x.shape)
        | np.prod(x.shape) | np.max((I, K)) | np.sum(x.shape) | np.arange(n).sum() | np.int32(I)
        | (np.int64(K) * I) | np.array(x.shape)[0] | np.asarray(n).dtype.itemsize
        | len(str(I)) | len(f"{(I):03d}") | int(repr(n)[-1]) | len(range(0, n, K)) | len([0] * n)
        | len({n, m, K}) | len({x.shape, (K, m)}) | {K: 5, 9: 7}.get(I, 1) | hash(n) | (4, 8, 2)[I % 3]
        | sorted([n, m, K])[1] | sum(i for i in range(I % 4)) | (I if B else I) | (B + I)
        | memo(I) | cached(I) | attempt(lambda: int(I), K) | attempt(lambda: len(list(x)), K)
        | attempt(lambda: x.reshape(-1, K).shape[0], 0) | attempt(lambda: K * 9 // (n - K), 5)
        | attempt(lambda: (x[:, 0] + jnp.ones(K)).size, 3) | attempt(lambda: jnp.arange(n / 2).size, 1)
        | attempt(lambda: jax.lax.top_k(x[:, 0], K)[0].size, 9) | halvings(n)
    """,
    "F": """
        (I * C) | (I / K) | (C / n) | (n / m) | (F + C) | (F - I) | (F * C) | (F / n) | -F | abs(F)
        | (F // 1) | (F % C) | n ** C | n ** -1 | 2 ** -n | C ** n | float(I) | float(F) | math.sqrt(n)
        | math.log(n + 1) | math.cos(F) | min(F, C) | max(F, I) | round(F, 1) | np.sqrt(n)
        | (np.float64(C) * n) | np.mean(x.shape) | np.ceil(n / K) | attempt(lambda: 1 / (n - K), 0.5)
        | attempt(lambda: float(n), 0.25)
    """,
    "B": """
        (I > I) | (I == K) | (I != I) | (I % K == 0) | (F > C) | (F <= I) | (F == K) | (n / K >= 1)
        | bool(I) | bool(F) | (not B) | (B and B) | (B or B) | (I in (1, K, 8)) | (I in {2, K})
        | (n in range(K, 9)) | (K in {n, m}) | (x.shape == (K, m)) | isinstance(I, int)
        | isinstance(F, float) | isinstance(I, (list, tuple)) | isinstance(n, np.integer)
        | np.isscalar(n) | np.isscalar(n / 2) | (type(I) is int) | (type(n / 2) == float)
        | hasattr(n, "__index__") | str(n).endswith("2") | (n / K).is_integer()
        | (jax.typeof(x[:, 0]) == jax.typeof(jnp.ones(K)))
        | (jax.eval_shape(jnp.transpose, x) == jax.eval_shape(jnp.negative, x))
        | all(jax.tree.map(operator.eq, x.shape, (K, m)))
    """,
    "USE": """
        y = y + I | y = y * 0.5 + F | y = y - y.mean(0) if B else y + 1 | y = y[: abs(I) + 1]
        | y = jnp.pad(y, ((I % 3, 1), (0, 0))) | y = jnp.roll(y, I, 0) | y = y + y[I % len(y)]
        | y = jnp.concatenate([y, jnp.full((I % 4, y.shape[1]), F, y.dtype)])
        | y = y * np.linspace(0, F, len(y), dtype="float32")[:, None] | y = jnp.where(B, y, -y)
        | y = y[:: I % 2 + 1].cumsum(0) | y = y + jnp.arange(abs(I) % 9 + 1).mean()
        | out.append(jnp.ones(2, "int8") * (I % 100)) | out.append(jnp.ones(2, "float16") * (F % 8))
        | out.append(jnp.asarray(F, "int32")) | out.append(I) | out.append(F)
    """,
}
CHOICES = {name: [" ".join(c.split()) for c in text.split("|")] for name, text in GRAMMAR.items()}
LEAVES = {"I": ["n", "m", "len(x)", "K"], "F": ["(n * C)", "(m / K)"], "B": ["(n > K)", "(n == m)"]}
PRELUDE = """
import functools, operator
TABLE = {}
def memo(k):
    if k not in TABLE:
        TABLE[k] = k + 1
    return TABLE[k]
@functools.lru_cache(typed=True)
def cached(k):
    return 2 * k
def attempt(fn, otherwise):
    try:
        return fn()
    except Exception:
        return otherwise
def halvings(k):
    count = 0
    while k > 1:
        k, count = k // 2, count + 1
    return count
def fn(x):
    (n, m), y, out = x.shape, x, []
"""


def expand(text, rng, depth):
    def one(word):
        if word == "K":
            return str(rng.randint(1, 6))
        if word == "C":
            return str(rng.choice([0.1, 0.29, 0.5, 0.7, 1.5, 2.0]))
        if word in LEAVES:
            return expand(rng.choice((CHOICES if depth > 0 else LEAVES)[word]), rng, depth - 1)
        return word

    return re.sub(r"\w+", lambda match: one(match[0]), text)


def source(seed):
    rng = random.Random(seed)
    uses = (rng.choice(CHOICES["USE"]) for _ in range(rng.randint(1, 2)))
    lines = [expand(use, rng, rng.choice([1, 1, 2, 3])) for use in uses]
    return "".join(f"    {line}\n" for line in (*lines, "return y, abs(y).sum(0), out"))


def function(seed):
    """A fresh one, with empty caches."""
    text, name = PRELUDE + source(seed), f"program{seed}.py"
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    scope = {"jax": jax, "jnp": jnp, "np": np, "math": math, "__name__": "program"}
    exec(compile(text, name, "exec"), scope)
    return scope["fn"]


def answer(fn, x):
    try:
        return fn(x)
    except (ArithmeticError, TypeError, ValueError, IndexError, AttributeError) as error:
        return error


def assert_agrees(result, wanted, where=None):
    """The same arrays, or the same error. A file has no Python to raise it, and names it."""
    if not isinstance(wanted, Exception):
        assert not isinstance(result, Exception), (where, result)
        harness.assert_same(result, wanted)
    elif isinstance(result, ps.ShapeError):
        assert f"fails with {type(wanted).__name__}: " in str(result), (where, result, wanted)
    else:
        assert (type(result), str(result)) == (type(wanted), str(wanted)), (where, result, wanted)


def check_program(seed, export=True):
    """Returns the worst strategy under each way of running it."""
    rng = random.Random(-seed)
    shapes = [
        (rng.randint(9, MOST), 3),
        (rng.randint(9, MOST), 4),
        (rng.randint(1, 8), rng.randint(2, 4)),
    ]
    calls = [harness.floats(*shape) for shape in shapes]
    expected = [answer(jax.jit(function(seed)), x) for x in calls]
    options = {"buckets": {"n": [MOST], "m": [4]}}
    axes = ([ps.Dim("n", max=MOST), ps.Dim("m", min=2, max=4)],)
    models = {
        trace: ps.jit(function(seed), dynamic_axes=axes, trace=trace, **options)
        for trace in ("auto", "concrete")
    }
    valid = [
        x for x, result in zip(calls, expected, strict=True) if not isinstance(result, Exception)
    ]
    if export and valid:
        trace = ("auto", "auto", "auto", "concrete")[seed // 4 % 4]
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "m")
            ps.export(function(seed), valid[0], dynamic_axes=axes, trace=trace, **options).save(
                path
            )
            models[f"file, {trace}"] = ps.load(path)
    worst = {}
    for way, model in models.items():
        for x, wanted in zip(calls, expected, strict=True):
            assert_agrees(answer(model, x), wanted, (way, x.shape))
        found = harness.strategies(model).values()
        worst[way] = max(
            found, key=("padded", "retraced", "exact", "traced").index, default="fails"
        )
    return worst


def _attempt(export_every, seed):
    host.blank = harness.garbage
    warnings.simplefilter("ignore")
    try:
        return check_program(seed, export=seed % export_every == 0)
    except Exception:
        return f"seed {seed}:\n{source(seed)}{traceback.format_exc(limit=-2)[-700:]}"


def main(_):
    seeds = range(flags.FLAGS.first, flags.FLAGS.first + flags.FLAGS.programs)
    failures, counts = 0, collections.defaultdict(collections.Counter)
    with multiprocessing.get_context("spawn").Pool(
        flags.FLAGS.workers, maxtasksperchild=100
    ) as workers:
        for outcome in workers.imap_unordered(
            functools.partial(_attempt, flags.FLAGS.export_every), seeds
        ):
            if isinstance(outcome, str):
                failures += 1
                print(outcome, flush=True)
                continue
            for way, strategy in outcome.items():
                counts[way][strategy] += 1
    for way, count in sorted(counts.items()):
        print(f"{way}: {', '.join(f'{n} {strategy}' for strategy, n in count.most_common())}")
    print(f"{len(seeds) - failures} passed, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    flags.DEFINE_integer("programs", 2000, "How many programs to run.")
    flags.DEFINE_integer("first", 0, "The first seed.")
    flags.DEFINE_integer("export_every", 4, "One in this many is also exported and loaded.")
    flags.DEFINE_integer("workers", os.cpu_count(), "How many processes to use.")
    app.run(main)
