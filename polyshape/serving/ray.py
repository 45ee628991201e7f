"""The server as a Ray Serve application. It needs the extra `ray`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from polyshape.inputs import fields
from polyshape.serving.app import Server
from polyshape.serving.limits import ServerOptions


class _Forwarded(Response):
    """Ray sends a response by calling it as an ASGI application, so this one can be the server."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class Replica:
    """Ray sends it no request until its constructor, and so its warm-up, has ended."""

    def __init__(self, path: str, options: Mapping[str, Any]) -> None:
        self._server = Server(path, **options)
        self._server.warm_up()

    async def check_health(self) -> None:
        """Ray replaces a replica for which this keeps raising."""
        if reason := self._server.why_unhealthy():
            raise RuntimeError(reason)

    async def __call__(self, request: Request) -> Response:
        return _Forwarded(self._server.app)


def application(
    path: str | os.PathLike[str],
    *,
    num_replicas: int | str | None = None,
    deployment: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """What `ray.serve.run` takes. Each replica serves the same routes as `polyshape serve`.

    Args:
        path: The artifact. Every node must be able to read it, and any `tokenizer`.
        num_replicas: How many processes serve it, or "auto". Default: 1, unless `deployment`
            has an `autoscaling_config`.
        deployment: More options of `ray.serve.deployment`, such as `ray_actor_options`.
        **options: The flags of `polyshape serve`, other than the host and the port.
    """
    queue = fields.read(ServerOptions, options).max_queue
    settings = {"name": "polyshape", "max_ongoing_requests": queue, "max_queued_requests": queue}
    if num_replicas is not None:
        settings["num_replicas"] = num_replicas
    if options.get("tokenizer") is not None:
        options["tokenizer"] = os.path.abspath(options["tokenizer"])
    replicas = serve.deployment(Replica, **{**settings, **(deployment or {})})
    return replicas.bind(os.path.abspath(path), options)
