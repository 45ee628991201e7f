"""Lets through only the requests that bear the server's key."""

from __future__ import annotations

import dataclasses
import hmac
import re

from starlette.types import ASGIApp, Receive, Scope, Send

from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.serving import openai
from polyshape.serving.replies import as_json, log_request

# An orchestrator's probes have no key.
_OPEN = ("/health", "/v2/health/live", "/v2/health/ready")


def checked_key(key: object) -> bytes:
    if not isinstance(key, str) or not re.fullmatch("[!-~]+", key):
        raise SpecError(
            "api_key must be printable ASCII with no spaces, and not empty.",
            Suggestion(
                "check --api_key and $POLYSHAPE_API_KEY. To serve with no key, set neither."
            ),
        )
    return key.encode()


@dataclasses.dataclass(frozen=True)
class NeedsKey:
    app: ASGIApp
    key: bytes = dataclasses.field(repr=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN or self._has_key(scope):
            await self.app(scope, receive, send)
            return
        reason = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
        error = openai.ApiError(reason, code="invalid_api_key", status=401)
        is_text = scope["path"].startswith("/v1")
        response = as_json(openai.failure(error) if is_text else {"error": reason}, 401)
        response.headers["WWW-Authenticate"] = "Bearer"
        log_request(scope, 401)
        await response(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return bool(scheme.lower() == b"bearer") and hmac.compare_digest(given.strip(), self.key)
