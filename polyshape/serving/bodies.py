"""Reads request bodies within a limit, and compresses responses."""

from __future__ import annotations

import json
import re
import zlib

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

# zlib's `wbits` for each content coding.
_CODINGS = {"gzip": 31, "x-gzip": 31, "deflate": 15}
# A list or an object takes twenty times the memory of its text, and much longer than a number.
MAX_LISTS = 2**20


def _too_large(limit: int, when: str = "") -> HTTPException:
    return HTTPException(413, f"The body is past the limit of {limit} bytes{when}.")


async def read(request: Request, limit: int) -> bytes:
    """The body as sent. Up to `limit` more bytes are discarded, so that a client gets the 413."""
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size <= limit:
                chunks.append(chunk)
            elif size > 2 * limit:
                break
    except ClientDisconnect:
        raise HTTPException(400, "The client left before the body ended.") from None
    if size > limit:
        raise _too_large(limit)
    return b"".join(chunks)


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    coding = encoding.strip().lower()
    if coding in ("", "identity"):
        return body
    if coding not in _CODINGS:
        raise HTTPException(415, f"Content-Encoding {encoding[:40]!r} is not gzip or deflate.")
    stream = zlib.decompressobj(_CODINGS[coding])
    try:
        data = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise HTTPException(400, f"The body is not valid {coding}: {error}.") from None
    if len(data) > limit:
        raise _too_large(limit, " once decompressed")
    if not stream.eof or stream.unused_data:
        raise HTTPException(400, f"The body is not exactly one whole {coding} stream.")
    return data


def parse(body: bytes) -> dict[str, object]:
    """A JSON object. msgspec's parser will not do: clients write NaN and Infinity as bare words."""
    if len(body) > MAX_LISTS and body.count(b"[") + body.count(b"{") > MAX_LISTS:
        raise HTTPException(
            413,
            f"The request opens more than {MAX_LISTS} brackets. Send a tensor's data as one flat "
            "list, or as binary data.",
        )
    try:
        message = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"The request is not valid JSON: {error}.") from None
    if not isinstance(message, dict):
        raise HTTPException(400, "The request must be a JSON object.")
    return message


def compress(body: bytes, accepted: str) -> tuple[bytes, str | None]:
    """The body in the first coding that `Accept-Encoding` allows, and that coding."""
    for item in accepted.lower().split(","):
        coding, _, quality = (part.strip() for part in item.partition(";"))
        if coding in _CODINGS and not re.fullmatch(r"q=0(\.0*)?", quality):
            return zlib.compress(body, 1, _CODINGS[coding]), coding
    return body, None
