"""Runs a server under uvicorn until it is told to stop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import os
import queue
import signal
import socket
import sys
import threading
from typing import Any

import uvicorn

from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.serving.app import Server
from polyshape.serving.replies import LAST_WORD, requests_logger


class _Log(logging.Handler):
    """Writes to stderr on a thread. If nobody reads that, lines are lost, and no request waits."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        self._lines: queue.Queue[bytes] = queue.Queue(10_000)
        self._thread = threading.Thread(target=self._write, name="polyshape-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(f"{self.format(record)}\n".encode())

    def finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(b"")
        self._thread.join(1)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while line := self._lines.get():
                os.write(2, line)


class _Draining(uvicorn.Server):
    """It ends what is still under way with an error, before uvicorn would cancel it."""

    def __init__(self, server: Server) -> None:
        self._server = server
        patience = math.ceil(server.options.drain_seconds) + LAST_WORD + 1
        options: Any = {"log_config": None, "access_log": False, "lifespan": "off"}
        super().__init__(uvicorn.Config(server.app, timeout_graceful_shutdown=patience, **options))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._server.options.drain_seconds
        asyncio.get_running_loop().call_later(seconds, self._server.cut_short)
        await super().shutdown(sockets)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        raise SpecError(
            f"Cannot listen on {host!r}, port {port}: {error}.",
            Suggestion("choose another --host or --port; port 0 takes any that is free."),
        ) from None
    # Connections inherit this. asyncio sets it only on sockets that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run(server: Server, host: str, port: int) -> None:
    """On SIGTERM or SIGINT, answers the requests under way and returns."""
    http = _Draining(server)
    requests_logger.setLevel(logging.INFO)
    requests_logger.addHandler(log := _Log())
    requests_logger.propagate = False

    def stop(*_: object) -> None:
        http.should_exit = True

    def warm_up() -> None:
        try:
            server.warm_up()
        except BaseException:
            stop()
            raise
        if not server.stopping.is_set():
            print("Ready", file=sys.stderr, flush=True)

    with _listen(host, port) as listener, concurrent.futures.ThreadPoolExecutor(1) as pool:
        # uvicorn raises the signal again when it is done, which would make a clean exit a kill.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}"
        print(f"Serving {server.name!r} at {url}", file=sys.stderr, flush=True)
        warming = pool.submit(warm_up)
        try:
            http.run([listener])
        finally:
            server.stopping.set()
            log.finish()
        warming.result()
    if server.is_busy:  # Nobody waits for it, XLA cannot be interrupted, and Python would wait.
        print("Exiting while the model still runs", file=sys.stderr, flush=True)
        os._exit(0)
