"""The server's throughput with and without batching: `python -m benchmarks.batching`.

16 clients each send single sentences of 4 to 16 tokens to MiniLM, one after another, on loopback.
The two servers take turns.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import json
import os
import statistics
import tempfile
import time
from typing import Any

import numpy as np

from examples.minilm.export import export
from tests.serving.client import message, serve

CLIENTS, REQUESTS, ROUNDS = 16, 960, 5


def throughput(server: Any, bodies: list[str]) -> tuple[float, Any]:
    def client(first: int) -> list[Any]:
        answers = []
        with contextlib.closing(server.connect()) as connection:
            for body in bodies[first::CLIENTS]:
                connection.request("POST", "/v2/models/minilm/infer", body)
                answers.append(connection.getresponse().read())
        return answers

    start = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
        answers = [answer for some in pool.map(client, range(CLIENTS)) for answer in some]
    rate = len(bodies) / (time.perf_counter() - start)
    return rate, np.array([json.loads(answer)["outputs"][0]["data"] for answer in answers])


def main() -> None:
    rng = np.random.default_rng(0)
    sentences = [rng.integers(1000, 30000, (1, n)) for n in rng.integers(4, 17, REQUESTS)]
    bodies = [json.dumps(message(ids)) for ids in sentences]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        export(path := os.path.join(folder, "minilm.polyshape"), max_batch=1, max_tokens=16)
        servers = [stack.enter_context(serve(path, f"--max_batch={n}")) for n in (32, 1)]
        rounds = [[throughput(server, bodies) for server in servers] for _ in range(ROUNDS)]
    batched, single = (statistics.median(r[i][0] for r in rounds) for i in (0, 1))
    print(
        f"batched: {batched:.0f} requests/s; unbatched: {single:.0f}; ratio {batched / single:.2f}"
    )
    print(f"largest difference: {max(abs(a[1] - b[1]).max() for a, b in rounds):.1e}")


if __name__ == "__main__":
    main()
