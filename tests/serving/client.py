"""Starts `polyshape serve` on loopback, and talks to it."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys
import threading
import time

import uvicorn

from tests.harness import ROOT


class Running:
    def __init__(self, process, port=None):
        self.process = process
        self.port = port or int(re.search(r"http://127\.0\.0\.1:(\d+)", self.until("Serving"))[1])
        self.address = f"127.0.0.1:{self.port}"

    def until(self, text):
        seen = []
        for line in self.process.stderr:
            if text in line:
                return line
            seen.append(line)
        raise AssertionError("".join(seen))

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def request(self, path, body=None, headers=None):
        """The status, and the body: parsed if it is JSON."""
        body = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            data = response.read()
        is_json = response.getheader("Content-Type") == "application/json"
        return response.status, json.loads(data) if is_json else data

    def metric(self, name):
        lines = self.request("/metrics")[1].decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


@contextlib.contextmanager
def serve(path, *flags, prelude="", ready=True):
    code = f"{prelude}\nfrom polyshape.cli.main import main\nraise SystemExit(main())"
    command = [sys.executable, "-c", code, "serve", str(path), "--port=0", *flags]
    options = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **options) as process:
        try:
            running = Running(process)
            if ready:
                running.until("Ready")
            yield running
        finally:
            process.kill()


@contextlib.contextmanager
def in_thread(server):
    """A `Server` in this process, where a test can reach into it."""
    http = uvicorn.Server(uvicorn.Config(server.app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=http.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Running(None, listener.getsockname()[1])
        finally:
            http.should_exit = True
            thread.join(60)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def message(x, name="ids", datatype="INT32", **fields):
    tensor = {"name": name, "datatype": datatype, "shape": x.shape, "data": x.ravel().tolist()}
    return {"inputs": [tensor | fields]}
