"""Talks to the served model through the `openai` client: `python -m examples.smollm.chat`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import openai
from absl import app, flags, logging

URL = flags.DEFINE_string("url", "http://127.0.0.1:8000/v1", "The server.")
KEY = flags.DEFINE_string("api_key", "none", "Its key, if it has one.")


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    client = openai.OpenAI(base_url=URL.value, api_key=KEY.value)
    name, messages = client.models.list().data[0].id, list[Any]()
    print("> ", end="", flush=True)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        answer = ""
        for chunk in client.chat.completions.create(
            model=name, messages=messages, stream=True, temperature=0.2
        ):
            answer += (piece := chunk.choices[0].delta.content or "")
            print(piece, end="", flush=True)
        messages.append({"role": "assistant", "content": answer})
        print("\n> ", end="", flush=True)


if __name__ == "__main__":
    app.run(main)
