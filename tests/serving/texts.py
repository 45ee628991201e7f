"""Small tokenizers, written as the files of GPT-2, T5 and Llama are, and text to check by."""

import functools
import json

import numpy as np
import openai
import tokenizers

from tests.generation.decoders import ATTENTION, VOCABULARY


def save(path, content):
    path.write_text(json.dumps(content, ensure_ascii=False), "utf-8")
    return path


def compiled(content):
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(content))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _file(names, special, **parts):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": names.index(x), "content": x, "special": True, **flags} for x in special]
    return {"version": "1.0", "added_tokens": added, **parts}


def byte_level():
    """Some of its tokens straddle two characters."""
    shown = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    hidden = [byte for byte in range(256) if byte not in shown]
    letters = [chr(b) if b in shown else chr(256 + hidden.index(b)) for b in range(256)]
    pairs = [b" a", b" \xe4", b"\xb8\xad", b"\xad\xe4", b"\xf0\x9f", b"\xa9 "]
    merges = [[letters[a], letters[b]] for a, b in pairs]
    names = [*letters, *map("".join, merges), "<|endoftext|>"]
    vocab = {name: i for i, name in enumerate(names)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return _file(names, names[-1:], model=model, pre_tokenizer=level, decoder=level)


def pieces(names, decoder=None):
    names = ["<unk>", "</s>", *names]
    space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    vocab = [[name, -1.0] for name in names]
    model = {"type": "Unigram", "vocab": vocab, "unk_id": 0, "byte_fallback": bool(decoder)}
    return _file(names, names[:2], model=model, pre_tokenizer=space, decoder=decoder or space)


WORDS = ["▁", "▁▁", "▁the", "▁cat", "▁a", "▁on", "▁é", "中", "\n", *"acehnost.,"]


def metaspace():
    return pieces(WORDS)


def byte_fallback():
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    names = [*WORDS, *(f"<0x{byte:02X}>" for byte in range(256))]
    return pieces(names, {"type": "Sequence", "decoders": steps})


def tiny():
    """For the models of `decoders`. It asks for truncation and padding, which must not happen."""
    more = [f"▁w{i}" if i % 2 else f"ß{i}😀" for i in range(VOCABULARY - 2 - len(WORDS))]
    cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    pad = {"strategy": {"Fixed": 6}, "direction": "Right", "pad_to_multiple_of": None}
    pad |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
    return pieces([*WORDS, *more]) | {"truncation": cut, "padding": pad}


@functools.cache
def plain():
    return compiled(tiny() | {"truncation": None, "padding": None})


def after(prompt, tokens):
    """The text that tokens add to a prompt, by the package's own decoder."""
    return plain().decode([*prompt, *tokens]).removeprefix(plain().decode(prompt))


def greedy_tokens(prompt, count, end=1):
    tokens = ATTENTION.alone(np.int32([prompt]), count)
    return tokens[: tokens.index(end) + 1] if end in tokens else tokens


def greedy(text, count):
    prompt = plain().encode(text).ids
    return after(prompt, greedy_tokens(prompt, count))


def client(address):
    return openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=0, timeout=60)
