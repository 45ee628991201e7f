"""distilgpt2 and SmolLM2-135M in llama.cpp's server."""

from __future__ import annotations

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks import models
from examples.gpt2 import model

_NAMES = {"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm"}
_LAYER_NAMES = {
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_LLAMA_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"{key}_proj": f"attn_{key}" for key in "qkv"},
    "o_proj": "attn_output",
    **{f"{key}_proj": f"ffn_{key}" for key in ("gate", "up", "down")},
}


@contextlib.contextmanager
def _writing(path: pathlib.Path, kind: str, repository: str, *sizes: int) -> Iterator[Any]:
    """`sizes` are the layers, the width, that of the hidden layer, and the heads."""
    import gguf
    from huggingface_hub import hf_hub_download

    tokenizer = pathlib.Path(hf_hub_download(repository, "tokenizer.json"))
    bpe, writer = json.loads(tokenizer.read_bytes())["model"], gguf.GGUFWriter(path, kind)
    writer.add_block_count(sizes[0])
    writer.add_embedding_length(sizes[1])
    writer.add_feed_forward_length(sizes[2])
    writer.add_head_count(sizes[3])
    writer.add_context_length(model.MAX_TOKENS)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges(bpe["merges"])
    writer.add_eos_token_id(len(bpe["vocab"]) - 1)
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_smollm(path: pathlib.Path, kind: str) -> None:
    """`kind` is one of llama.cpp's types, such as "Q8_0"."""
    import gguf

    with _writing(path, "llama", models.SMOLLM, 30, 576, 1536, 9) as writer:
        writer.add_head_count_kv(3)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_rope_freq_base(1e5)
        for name, weight in models.smollm_params().items():
            parts = name.split(".")
            if parts[-2] in ("q_proj", "k_proj"):  # It rotates neighbours, and not halves.
                weight = weight.reshape(-1, 2, 32, 576).swapaxes(1, 2).reshape(weight.shape)
            block = f"blk.{parts[2]}." if parts[1] == "layers" else ""
            stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
            data = gguf.quantize(weight, stored)
            writer.add_tensor(f"{block}{_LLAMA_NAMES[parts[-2]]}.weight", data, raw_dtype=stored)


def write_gpt2(path: pathlib.Path) -> None:
    width = model.HEADS * model.HEAD_WIDTH
    with _writing(
        path, "gpt2", model.REPOSITORY, model.LAYERS, width, 4 * width, model.HEADS
    ) as writer:
        writer.add_layer_norm_eps(1e-5)
        for name, weight in model.load_params().items():
            stem, _, kind = name.rpartition(".")
            if stem in _NAMES:
                writer.add_tensor(f"{_NAMES[stem]}.{kind}", weight)
            else:
                _, layer, part = stem.split(".", 2)
                transposed = np.ascontiguousarray(weight.T)
                writer.add_tensor(f"blk.{layer}.{_LAYER_NAMES[part]}.{kind}", transposed)


@contextlib.contextmanager
def serving(
    program: str, weights: pathlib.Path, slots: int, capacity: int, caches: bool = False
) -> Iterator[Callable[[Sequence[Any], int], list[list[int]]]]:
    """Gives a function from prompts and a count to the greedy tokens of each."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = (
        f"--host 127.0.0.1 --port {port} --threads {os.cpu_count()} --parallel {slots} "
        f"--ctx-size {slots * capacity} --cache-type-k f32 --cache-type-v f32 "
        f"--cache-ram {8192 * caches} "
        "--flash-attn off --kv-unified"  # Each of these is faster here than the default.
    )

    def generate(prompts: Sequence[Any], count: int) -> list[list[int]]:
        body = {
            "prompt": [ids[0].tolist() for ids in prompts],
            "n_predict": count,
            "samplers": ["top_k"],
            "top_k": 1,
            "ignore_eos": True,
            "cache_prompt": caches,
            "return_tokens": True,
        }
        url = f"http://127.0.0.1:{port}/completion"
        with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
            answers = json.load(response)
        return [answer["tokens"] for answer in (answers if len(prompts) > 1 else [answers])]

    command = [program, "--model", str(weights), *options.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            _wait_until_ready(server, port)
            yield generate
        finally:
            server.terminate()


def _wait_until_ready(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with contextlib.suppress(OSError):
            urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
            return
        time.sleep(0.2)
    raise RuntimeError(f"llama-server has ended with status {server.returncode}.")
