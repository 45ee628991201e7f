"""The requests of OpenAI's completions and chat APIs, and the form of their errors."""

from __future__ import annotations

import json
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta
from starlette.exceptions import HTTPException

from polyshape.generation.sampling import MAX_LOGPROBS
from polyshape.inputs import fields
from polyshape.lowering.dims import INT32_MAX
from polyshape.serving import bodies

MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_MESSAGES = 4096
DONE = b"data: [DONE]\n\n"
_PROMPTS = "a string, a list of token ids, or a list of either"
_STOPS = f"a string or a list of up to {MAX_STOPS}, each of 1 to {MAX_STOP_CHARACTERS} characters"
_MESSAGES = f'a list of 1 to {MAX_MESSAGES} objects with a "role", and text as their "content"'
_Prompts = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARACTERS)]
_Stops = _Stop | Annotated[tuple[_Stop, ...], Meta(max_length=MAX_STOPS)]
_Count = Annotated[int, Meta(ge=0, description="an integer, 0 or more")]
_Share = Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]
_Penalty = Annotated[float, Meta(ge=-2, le=2, description="a number from -2 to 2")]
_Top = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS, description=f"an integer up to {MAX_LOGPROBS}")]
_Bias = dict[
    Annotated[str, Meta(pattern=r"^[0-9]{1,9}\Z")], Annotated[float, Meta(ge=-100, le=100)]
]


class ApiError(HTTPException):
    """An error with the name of the field that is to blame, or with one of the API's codes."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # It pads the events, and changes no answer.


class TextRequest(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that both APIs have. `null` asks for the default."""

    # The fields that the server lacks, and the values at which they do nothing.
    NEUTRAL: ClassVar[dict[str, tuple[object, ...]]] = {"min_tokens": (0,)}

    model: Annotated[str | None, Meta(description="the name that /v1/models lists")] = None
    max_tokens: _Count | None = None
    stop: Annotated[_Stops, Meta(description=_STOPS)] = ()
    stop_token_ids: Annotated[list[fields.Count], Meta(description="a list of token ids")] = []
    ignore_eos: bool = False
    n: Annotated[int, Meta(ge=1, description="an integer, 1 or more")] = 1
    temperature: fields.Finite = 1.0
    top_p: _Share = 1.0
    top_k: Annotated[int, Meta(ge=-1, description="an integer, -1 or more")] = 0
    min_p: _Share = 0.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100, description="from 0.01 to 100")] = 1
    logit_bias: Annotated[_Bias, Meta(description="a number from -100 to 100 by token id")] = {}
    seed: int | None = None
    stream: bool = False
    stream_options: Annotated[
        _StreamOptions | None, Meta(description='an object such as {"include_usage": true}')
    ] = None
    user: str | None = None

    @classmethod
    def read(cls, body: bytes) -> Self:
        """A request, checked as far as that can be done without the model."""
        message, known = bodies.parse(body), cls.__struct_fields__
        for name, value in message.items():
            if value is None or name in known:
                continue
            if name not in cls.NEUTRAL:
                raise _unsupported(name[:60], f"It takes {', '.join(known)}.")
            if value not in cls.NEUTRAL[name]:
                raise _unsupported(
                    name, f"Leave it out, or send {json.dumps(cls.NEUTRAL[name][0])}."
                )
        try:
            request = fields.read(cls, message)
        except fields.FieldError as error:
            raise ApiError(error.reason, error.field) from None
        if request.stream_options and not request.stream:
            raise ApiError("'stream_options' needs 'stream' to be true.", "stream_options")
        _check_text("stop", request.stops)
        request.check()
        return request

    def check(self) -> None:
        """Raises for what the types of its own fields allow, but the server does not."""

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def has_running_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.continuous_usage_stats)

    @property
    def top(self) -> int | None:
        """How many alternatives to report for a token. None if it wants no log-probabilities."""
        return None

    def sampling(self, i: int) -> dict[str, Any]:
        """The generator's options for a prompt's choice `i`, but for those that end it."""
        return {
            # A `top_p` of 0 leaves the likeliest token alone.
            "temperature": self.temperature if self.top_p else 0.0,
            "top_p": self.top_p or 1.0,
            "top_k": self.top_k if 0 < self.top_k <= INT32_MAX else None,  # Past any vocabulary.
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "logprobs": self.top,
            "seed": None if self.seed is None else self.seed + i,
        }


class CompletionRequest(TextRequest, frozen=True, kw_only=True):
    """That of `/v1/completions`."""

    NEUTRAL: ClassVar = TextRequest.NEUTRAL | {"suffix": ("",)}

    prompt: Annotated[_Prompts, Meta(description=_PROMPTS)] = ""
    max_tokens: _Count = 16
    echo: bool = False
    logprobs: _Top | None = None
    best_of: int | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each is a string, or a list of token ids."""
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def top(self) -> int | None:
        return self.logprobs

    def check(self) -> None:
        if self.best_of not in (None, 1, self.n):
            raise _unsupported("best_of", "Leave it out, or make it equal to 'n'.")
        if isinstance(self.prompt, list) and len(set(map(type, self.prompt))) > 1:
            raise ApiError(f"prompt must be {_PROMPTS}; got a list of several kinds.", "prompt")
        _check_text("prompt", self.prompts)


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Message(msgspec.Struct):
    """Clients send an answer back with all its fields, so unknown ones are let through."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: Annotated[list[None], Meta(max_length=0)] | None = None

    def for_template(self) -> dict[str, str]:
        parts = self.content if isinstance(self.content, list) else ()
        text = self.content if isinstance(self.content, str) else "\n".join(x.text for x in parts)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text, **({"name": self.name} if self.name else {})}


class ChatRequest(TextRequest, frozen=True, kw_only=True):
    """That of `/v1/chat/completions`."""

    NEUTRAL: ClassVar = TextRequest.NEUTRAL | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (False, True),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "echo": (False,),
    }

    messages: Annotated[
        list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES, description=_MESSAGES)
    ]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0
    metadata: Annotated[dict[str, Any], Meta(description="an object")] = {}

    @property
    def conversation(self) -> list[dict[str, str]]:
        return [message.for_template() for message in self.messages]

    @property
    def top(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def check(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        _check_text("messages", [text for each in self.conversation for text in each.values()])


def _check_text(name: str, listed: Any) -> None:
    try:
        "".join(text for text in listed if isinstance(text, str)).encode()
    except UnicodeEncodeError as error:
        found = error.object[error.start]
        raise ApiError(f"{name!r} has the lone surrogate {found!a}.", name) from None


def _unsupported(name: str, advice: str) -> ApiError:
    message = f"This server does not support {name!r}. {advice}"
    return ApiError(message, name, "unsupported_parameter")


def failure(error: HTTPException) -> dict[str, object]:
    kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status_code == 429 else kind
    param, code = (error.param, error.code) if isinstance(error, ApiError) else (None, None)
    text = error.detail
    if error.status_code == 404 and code is None:
        text = "There is no such route; use /v1/completions, /v1/chat/completions or /v1/models."
    return {"error": {"message": text, "type": kind, "param": param, "code": code}}
