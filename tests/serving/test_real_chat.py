"""SmolLM2-135M-Instruct with its real weights, from the example's export to the `openai` client."""

import jax
import numpy as np
import pytest

from examples.smollm import export, model
from examples.text import read_tokenizer
from tests.serving import texts
from tests.serving.client import serve

QUESTION, COUNT = "What is a compiler?", 24
PROMPT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    f"<|im_end|>\n<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
)


def greedy(tokenizer):
    """With no cache. Later tokens change nothing, so one length serves."""
    prompt, params = tokenizer.encode(PROMPT).ids, jax.device_put(model.load_params())
    ids, step = np.int32([prompt + [0] * COUNT]), jax.jit(model.step)
    for i in range(len(prompt), ids.size):
        ids[0, i] = np.asarray(step(params, ids, model.empty_cache())[0])[0, i - 1].argmax()
    return tokenizer.decode(ids[0, len(prompt) :].tolist())


@pytest.mark.download
def test_the_chat_is_that_of_a_plain_loop(tmp_path):
    path, tokenizer = export.export(tmp_path, context=128), tmp_path / "tokenizer.json"
    request = {"model": "smollm", "temperature": 0, "max_tokens": COUNT}
    request["messages"] = [{"role": "user", "content": QUESTION}]
    with (
        serve(path, f"--tokenizer={tokenizer}", "--max_batch=1", "--draft=lookup") as server,
        texts.client(server.address) as client,
    ):
        whole = client.chat.completions.create(**request).choices[0].message.content
        chunks = client.chat.completions.create(**request, stream=True)
        streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert whole == streamed == greedy(read_tokenizer(tokenizer))
