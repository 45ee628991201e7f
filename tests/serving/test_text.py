"""The server's tokenizer, and text in pieces, against the package's decoding of whole texts."""

import json
import random
import sys

import pytest
import tokenizers

import polyshape as ps
from examples.text import read_tokenizer
from polyshape.serving.pieces import Pieces
from polyshape.serving.tokenizer import Tokenizer
from tests.serving import texts


@pytest.fixture
def load(tmp_path):
    def load(content, extra=0, **options):
        size = texts.compiled(content).get_vocab_size() + extra
        return Tokenizer(texts.save(tmp_path / "t.json", content), size, **options)

    return load


def in_pieces(tokenizer, last, tokens, stops=()):
    pieces, found = Pieces(tokenizer, last, stops, tokenizer.stop_tokens), []
    for token in tokens:
        found.append(pieces.add(token))
        if pieces.has_stopped:
            break
    return [*found, pieces.end()]


@pytest.mark.parametrize("make", [texts.byte_level, texts.metaspace, texts.byte_fallback])
def test_pieces_join_to_the_whole_text(load, make):
    tokenizer, whole, rng = load(make()), texts.compiled(make()), random.Random(0)
    (end,) = tokenizer.stop_tokens
    for _ in range(300):
        words = rng.choices([" the", " ", "  ", "é", " 中", "中", "😀", "\n", "a", "\ufffd"], k=8)
        prompt, tokens = (whole.encode(text).ids for text in ("a cat", "".join(words)))
        tokens = tokens[rng.randrange(2) :]
        # After the end of a text, a new one starts with no space.
        for before in prompt, [end]:
            expected = whole.decode(before + tokens).removeprefix(whole.decode(before))
            assert "".join(in_pieces(tokenizer, before[-1], tokens)) == expected


def test_any_byte_level_tokens_decode_as_the_package_does(load):
    tokenizer, whole = load(texts.byte_level(), extra=3), texts.compiled(texts.byte_level())
    rng = random.Random(0)
    likely = [*"é中😀 ".encode(), *range(256, 266)]
    for pool in [range(266), likely] * 300:
        tokens = rng.choices(pool, k=10)
        assert "".join(in_pieces(tokenizer, 97, tokens)) == whole.decode(tokens)


def test_a_bad_byte_spoils_only_itself(load):
    tokenizer, whole = load(texts.byte_fallback()), texts.compiled(texts.byte_fallback())
    names = "<0xC3> <0xA9> <0xFF> <0x0A> ▁the <0xE4> <0xB8>".split()
    found = in_pieces(tokenizer, 4, map(whole.token_to_id, names))
    assert found == ["", "é", "\ufffd", "\n", " the", "", "", "\ufffd"]


def test_the_work_for_a_token_does_not_grow(load, monkeypatch):
    tokenizer, lengths = load(texts.byte_level()), []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    found = in_pieces(tokenizer, 97, [0x80] * 500 + [97] * 500, ["aab"])
    assert sum(lengths) <= 4000 and max(map(len, found)) == 2
    assert "".join(found) == "\ufffd" * 500 + "a" * 500


def test_stop_strings_across_tokens(load):
    tokenizer, whole = load(texts.byte_level()), texts.compiled(texts.byte_level())
    rng = random.Random(1)
    for _ in range(500):
        text, stop = ("".join(rng.choices("a 中", k=k)) for k in (12, rng.randint(1, 4)))
        found = in_pieces(tokenizer, 97, whole.encode(text).ids, ["never", stop])
        assert "".join(found) == text.partition(stop)[0]


def test_which_tokens_end_a_text(load, caplog):
    assert load(texts.byte_level()).stop_tokens == {262}
    assert load(texts.metaspace()).stop_tokens == {1}
    assert load(texts.metaspace(), stop_tokens=["▁the", 7]).stop_tokens == {4, 7}
    content = json.loads(json.dumps(texts.metaspace()).replace("</s>", "[END]"))
    assert not caplog.text and not load(content).stop_tokens and "stop_tokens" in caplog.text
    content = json.loads(tokenizers.Tokenizer.from_str(json.dumps(content)).to_str())  # Format 2.
    assert load(content | {"role_to_token": {"eos_token": "[END]"}}).stop_tokens == {1}
    for wrong in ["the end"], [99], [-1], [1.0], "</s>":
        with pytest.raises(ps.SpecError, match=r"stop.token"):
            load(content, stop_tokens=wrong)


def test_an_empty_prompt_starts_a_text_if_a_token_does(load):
    assert load(texts.byte_level()).encode("") == [262]
    with pytest.raises(ps.ShapeError, match="empty"):
        load(texts.metaspace()).encode("")


def test_bad_files(load, tmp_path, monkeypatch):
    with pytest.raises(ps.SpecError, match="21 tokens, but the model has 20"):
        load(texts.metaspace(), extra=-1)
    path = tmp_path / "other.json"
    for data in None, b"", b"[]", b'{"eos_token": "</s>"}', b"\x0a\xff\x80":
        if data is not None:
            path.write_bytes(data)
        with pytest.raises(ps.SpecError, match="Cannot read the tokenizer"):
            Tokenizer(path, 21)
    path.write_text(json.dumps(texts.metaspace()), "utf-8-sig")
    assert Tokenizer(path, 21).encode("the cat") == [4, 5]
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ps.SpecError, match=r"(?s)needs the package tokenizers.*\[serve\]"):
        Tokenizer(path, 21)


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "logits", "end"),
    [("distilbert/distilgpt2", 50257, 50256), ("google-t5/t5-small", 32128, 1)],
)
def test_real_files(name, logits, end):
    from huggingface_hub import hf_hub_download

    path, rng = hf_hub_download(name, "tokenizer.json"), random.Random(0)
    tokenizer, whole = Tokenizer(path, logits), read_tokenizer(path)
    assert tokenizer.stop_tokens == {end}
    for tokens in rng.sample(range(logits), logits), rng.choices(range(300), k=5000):
        assert "".join(in_pieces(tokenizer, end, tokens)) == whole.decode(tokens)
