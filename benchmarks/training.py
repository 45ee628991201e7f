"""A training step on a ragged batch: `ps.vmap`, against the same model batched by hand.

Each time includes making the batch from a list of NumPy examples. The ways take turns.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import polyshape as ps
from examples import molecules
from examples.counting import count_compiles

WIDTH, HEADS, LAYERS, WORDS, LONGEST, EXAMPLES = 256, 4, 2, 2000, 512, 32
Step = Callable[[Sequence[Any]], Any]


def sentences(rng: np.random.Generator) -> list[dict[str, Any]]:
    lengths = np.clip(rng.lognormal(np.log(24), 0.7, EXAMPLES), 1, LONGEST).astype(int)
    return [
        {"ids": rng.integers(WORDS, size=n, dtype=np.int32), "label": np.int32(n % 2)}
        for n in lengths
    ]


def weights(rng: np.random.Generator) -> dict[str, Any]:
    def matrix(rows: int, columns: int) -> jax.Array:
        return jnp.asarray(rng.normal(0, rows**-0.5, (rows, columns)), np.float32)

    shapes = {name: (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    return {
        "words": matrix(WORDS, WIDTH),
        "places": matrix(LONGEST, WIDTH),
        "layers": [{k: matrix(*shape) for k, shape in shapes.items()} for _ in range(LAYERS)],
        "out": matrix(WIDTH, 2),
    }


def attention(q: jax.Array, k: jax.Array, v: jax.Array, real: Any = None) -> jax.Array:
    q, k, v = (x.reshape(*x.shape[:-1], HEADS, -1) for x in (q, k, v))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) * (WIDTH // HEADS) ** -0.5
    if real is not None:
        scores = jnp.where(real[:, None, None], scores, -1e9)
    mixed = jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(scores), v)
    return mixed.reshape(*mixed.shape[:-2], WIDTH)


def encode(w: Any, x: jax.Array, attend: Callable[..., jax.Array]) -> jax.Array:
    for layer in w["layers"]:
        h = jax.nn.standardize(x)
        x += attend(*(h @ layer[name] for name in "qkv")) @ layer["o"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return x


def error(w: Any, pooled: jax.Array, label: jax.Array) -> jax.Array:
    return -(jax.nn.log_softmax(pooled @ w["out"]) * jax.nn.one_hot(label, 2)).sum(-1)


def one_sentence(w: Any, example: Any) -> jax.Array:
    x = w["words"][example["ids"]] + w["places"][: len(example["ids"])]
    return error(w, encode(w, x, attention).mean(0), example["label"])


def masked(w: Any, ids: Any, real: Any, labels: Any) -> jax.Array:
    x = w["words"][ids] + w["places"][: ids.shape[1]]
    x = encode(w, x, lambda *qkv: attention(*qkv, real))
    pooled = jnp.where(real[..., None], x, 0).sum(1) / real.sum(1, keepdims=True)
    return error(w, pooled, labels).mean()


def packed(
    w: Any, ids: Any, owner: Any, place: Any, rows: Any, real: Any, labels: Any
) -> jax.Array:
    def attend(*qkv: jax.Array) -> jax.Array:
        return attention(*(x[rows] for x in qkv), real)[owner, place]

    x = encode(w, w["words"][ids] + w["places"][place], attend)
    pooled = jax.ops.segment_sum(x, owner, len(labels)) / real.sum(1, keepdims=True)
    return error(w, pooled, labels).mean()


def _lanes(examples: Sequence[Any]) -> tuple[Any, Any, Any]:
    lengths = np.array([len(x["ids"]) for x in examples])
    real = np.arange(ps.buckets.power_of_two()(lengths.max())) < lengths[:, None]
    ids = np.concatenate([x["ids"] for x in examples])
    return ids, real, np.array([x["label"] for x in examples])


def mask_by_hand(examples: Sequence[Any]) -> tuple[Any, ...]:
    ids, real, labels = _lanes(examples)
    padded = np.zeros(real.shape, np.int32)
    padded[real] = ids
    return padded, real, labels


def pack_by_hand(examples: Sequence[Any]) -> tuple[Any, ...]:
    ids, real, labels = _lanes(examples)
    rows, (owner, place) = np.zeros(real.shape, np.int32), np.nonzero(real)
    rows[real] = np.arange(len(ids))
    extra = 0, -len(ids) % 256
    owner = np.pad(owner, extra, constant_values=len(examples))
    return np.pad(ids, extra), owner, np.pad(place, extra), rows, real, labels


def stepping(w: Any, loss: Callable[..., Any], batch: Callable[..., Any]) -> Step:
    step = jax.jit(jax.value_and_grad(loss))
    return lambda examples: step(w, *batch(examples))


def with_polyshape(w: Any, loss: Callable[..., Any], axes: Any) -> Step:
    def mean(w: Any, batch: Any) -> jax.Array:
        return ps.vmap(loss, (None, 0))(w, batch).mean()  # type: ignore[no-any-return]

    return stepping(w, mean, lambda examples: [ps.stack(examples, axes)])


def compare(title: str, ways: dict[str, Step], batches: Sequence[Any], rounds: int) -> None:
    """The first way is the one to compare with."""
    compiles, losses = {}, {}
    for name, step in ways.items():
        with count_compiles() as seen:
            losses[name] = [float(step(examples)[0]) for examples in batches]
        compiles[name] = len(seen)
    best = {name: np.full(len(batches), np.inf) for name in ways}
    for _ in range(rounds):
        for i, examples in enumerate(batches):
            for name, step in ways.items():
                start = time.perf_counter()
                jax.block_until_ready(step(examples))
                best[name][i] = min(best[name][i], time.perf_counter() - start)
    print(title)
    first = next(iter(ways))
    for name, times in best.items():
        np.testing.assert_allclose(losses[name], losses[first], rtol=1e-4)
        ratio = times.mean() / best[first].mean()
        print(f"  {name:16}{times.mean() * 1e3:8.2f} ms {ratio:6.2f}x {compiles[name]:3} compiles")


def count_buckets(title: str, draw: Callable[[Any], Any], axes: Any, seeds: int = 20) -> None:
    """Under `jax.jit`, each distinct set of shapes is one compile."""
    counts = []
    for rng in map(np.random.default_rng, range(seeds)):
        batches = (ps.stack(draw(rng), axes) for _ in range(200))
        shapes = [tuple(x.shape for x in jax.tree.leaves(batch)) for batch in batches]
        counts.append((len(set(shapes[:20])), len(set(shapes))))
    mean, most = np.mean(counts, 0), np.max(counts, 0)
    print(f"{title}: compiles for 20 and 200 batches: mean {mean}, most {most} over {seeds} seeds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--only", choices=("sentences", "graphs", "buckets"))
    options, rng = parser.parse_args(), np.random.default_rng(0)

    def draw(rng: np.random.Generator) -> list[Any]:
        return [molecules.molecule(rng) for _ in range(EXAMPLES)]

    if options.only in (None, "sentences"):
        w = weights(rng)
        ways = {
            "packed by hand": stepping(w, packed, pack_by_hand),
            "ps.vmap": with_polyshape(w, one_sentence, {"ids": "n"}),
            "masked by hand": stepping(w, masked, mask_by_hand),
        }
        compare("32 sentences", ways, [sentences(rng) for _ in range(options.batches)], 2)
    if options.only in (None, "graphs"):
        w = molecules.initial_weights(rng)
        ways = {
            "joined by hand": stepping(w, molecules.joined_loss, lambda x: [molecules.join(x)]),
            "ps.vmap": with_polyshape(w, molecules.loss, molecules.AXES),
        }
        compare("32 graphs", ways, [draw(rng) for _ in range(options.batches)], 20)
    if options.only in (None, "buckets"):
        count_buckets("Sentences", sentences, {"ids": "n"})
        count_buckets("Graphs", draw, molecules.AXES)


if __name__ == "__main__":
    main()
