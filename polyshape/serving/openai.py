"""The messages of OpenAI's completions API."""

from __future__ import annotations

import json
import time
import uuid
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from starlette.exceptions import HTTPException

from polyshape.inputs import fields
from polyshape.lowering.dims import INT32_MAX
from polyshape.serving import bodies

MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
DONE = b"data: [DONE]\n\n"
# The fields that the server lacks, and the values at which they do nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "logprobs": (None,),
    "frequency_penalty": (None, 0),
    "presence_penalty": (None, 0),
    "logit_bias": (None, {}),
    "suffix": (None, ""),
}
_PROMPTS = "a string, a list of token ids, or a list of either"
_STOPS = f"a string or a list of up to {MAX_STOPS}, each of 1 to {MAX_STOP_CHARACTERS} characters"
_Prompts = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARACTERS)]
_Stops = _Stop | Annotated[tuple[_Stop, ...], Meta(max_length=MAX_STOPS)]


class ApiError(HTTPException):
    """An error with the name of the field that is to blame, or with one of the API's codes."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # It pads the events, and changes no answer.


class CompletionRequest(msgspec.Struct, frozen=True):
    """The API's fields. `null` asks for the default."""

    model: Annotated[str, Meta(description="the name that /v1/models lists")]
    prompt: Annotated[_Prompts, Meta(description=_PROMPTS)] = ""
    stop: Annotated[_Stops, Meta(description=_STOPS)] = ()
    max_tokens: Annotated[int, Meta(ge=0, description="an integer, 0 or more")] = 16
    n: Annotated[int, Meta(ge=1, description="an integer, 1 or more")] = 1
    temperature: fields.Finite = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")] = 1.0
    top_k: Annotated[int, Meta(ge=-1, description="an integer, -1 or more")] = 0
    seed: int | None = None
    echo: bool = False
    stream: bool = False
    stream_options: Annotated[
        _StreamOptions | None, Meta(description='an object such as {"include_usage": true}')
    ] = None
    user: str | None = None
    best_of: int | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each is a string, or a list of token ids."""
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def sampling(self, i: int) -> dict[str, Any]:
        """The generator's options for a prompt's choice `i`."""
        return {
            "max_tokens": self.max_tokens,
            # A `top_p` of 0 leaves the likeliest token alone.
            "temperature": self.temperature if self.top_p else 0.0,
            "top_p": self.top_p or 1.0,
            "top_k": self.top_k if 0 < self.top_k <= INT32_MAX else None,  # Past any vocabulary.
            "seed": None if self.seed is None else self.seed + i,
        }


def read(body: bytes) -> CompletionRequest:
    """A request, checked as far as that can be done without the model."""
    message, known = bodies.parse(body), CompletionRequest.__struct_fields__
    for name, value in message.items():
        if name in _NEUTRAL and value not in _NEUTRAL[name]:
            neutral = json.dumps(_NEUTRAL[name][-1])
            raise _unsupported(name, f"Leave it out, or send {neutral}.")
        if name not in _NEUTRAL and name not in known:
            raise _unsupported(name[:60], f"It takes {', '.join(known)}.")
    try:
        request = fields.read(CompletionRequest, message)
    except fields.FieldError as error:
        raise ApiError(error.reason, error.field) from None
    if request.best_of not in (None, 1, request.n):
        raise _unsupported("best_of", "Leave it out, or make it equal to 'n'.")
    if request.stream_options and not request.stream:
        raise ApiError("'stream_options' needs 'stream' to be true.", "stream_options")
    if isinstance(request.prompt, list) and len(set(map(type, request.prompt))) > 1:
        raise ApiError(f"prompt must be {_PROMPTS}; got a list of several kinds.", "prompt")
    for name, listed in ("prompt", request.prompts), ("stop", request.stops):
        try:
            "".join(text for text in listed if isinstance(text, str)).encode()
        except UnicodeEncodeError as error:
            found = error.object[error.start]
            raise ApiError(f"{name!r} has the lone surrogate {found!a}.", name) from None
    return request


def _unsupported(name: str, advice: str) -> ApiError:
    message = f"This server does not support {name!r}. {advice}"
    return ApiError(message, name, "unsupported_parameter")


def head(model: str) -> dict[str, object]:
    """The fields that a completion has, and that are the same in each of its chunks."""
    name = f"cmpl-{uuid.uuid4().hex}"
    return {"id": name, "object": "text_completion", "created": int(time.time()), "model": model}


def choice(index: int, text: str, finish_reason: str | None) -> dict[str, object]:
    return {"index": index, "text": text, "logprobs": None, "finish_reason": finish_reason}


def usage(prompt: int, completion: int) -> dict[str, int]:
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}


def failure(error: HTTPException) -> dict[str, object]:
    kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status_code == 429 else kind
    param, code = (error.param, error.code) if isinstance(error, ApiError) else (None, None)
    is_route = error.status_code == 404 and code is None
    text = (
        "There is no such route; use /v1/completions or /v1/models." if is_route else error.detail
    )
    return {"error": {"message": text, "type": kind, "param": param, "code": code}}
