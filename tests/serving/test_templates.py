"""From a conversation to tokens, with the files that lie beside a tokenizer."""

import json

import pytest

import polyshape as ps
from polyshape.serving.chat import Template
from polyshape.serving.openai import ApiError
from polyshape.serving.tokenizer import Tokenizer
from tests.serving import texts

SOURCE = """{% for message in messages %}
  {% generation %}{{ message.role[0] }} {{ message.content + eos_token }}{% endgeneration %}
{% endfor %}{% if add_generation_prompt %}a{% endif %}"""


@pytest.fixture
def load(tmp_path):
    def load(content, config, encoding="utf-8", **files):
        for name, data in {"tokenizer_config": config, **files}.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(data), encoding)
        size = len(content["model"]["vocab"])
        return Tokenizer(texts.save(tmp_path / "tokenizer.json", content), size)

    return load


def chat(tokenizer, *contents):
    messages = [{"role": "assistant", "content": content} for content in contents]
    return Template(tokenizer.folder.template, tokenizer).encode(messages)


@pytest.mark.parametrize(
    ("content", "end"), [(texts.byte_level(), "<|endoftext|>"), (texts.byte_fallback(), "</s>")]
)
def test_only_the_template_makes_special_tokens(load, content, end):
    tokenizer = load(content, {"chat_template": SOURCE, "eos_token": {"content": end}})
    (special,) = tokenizer.stop_tokens
    expected = texts.compiled(content).encode(f"a the cat{end}a on{end}a").ids
    assert chat(tokenizer, "the cat", "on") == expected
    typed = chat(tokenizer, f"the{end}cat{end}", end)
    assert typed.count(special) == 2
    assert tokenizer.decode(typed).replace(" ", "") == f"athe{end}cat{end}{end}a{end}{end}a"


def test_two_messages_do_not_make_a_special_token(load):
    source = "{% for m in messages %}{{ m.content | trim }}{% endfor %}"
    tokenizer = load(texts.byte_level(), {"chat_template": source})
    tokens = chat(tokenizer, "a<|end ", "oftext|>")
    assert tokenizer.decode(tokens) == "a<|endoftext|>" and 262 not in tokens


def test_it_is_the_prompt_that_transformers_makes(load, tmp_path):
    transformers = pytest.importorskip("transformers")
    ours = load(texts.byte_level(), {"chat_template": SOURCE, "eos_token": "<|endoftext|>"})
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    messages = [{"role": "assistant", "content": " a 中 "}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert chat(ours, " a 中 ") == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_end_tokens_and_a_list_of_templates(load, encoding, tmp_path):
    listed = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "on"}]
    ends = {"eos_token_id": [4, 7]}
    tokenizer = load(texts.metaspace(), {"chat_template": listed}, encoding, generation_config=ends)
    assert (tokenizer.stop_tokens, tokenizer.folder.template) == ({4, 7}, "on")
    (tmp_path / "chat_template.jinja").write_text("the cat\r\n", "utf-8-sig")
    assert chat(load(texts.metaspace(), {}), "a") == [4, 5]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", ApiError, "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", ApiError, "unsafe"),
        ("{{ messages.pop() }}", ApiError, "unsafe"),
        ("{% for %}", ps.SpecError, "line 1"),
        (5, ps.SpecError, "tokenizer_config.json"),
    ],
)
def test_a_template_that_fails(load, source, error, message):
    with pytest.raises(error, match=message):
        chat(load(texts.metaspace(), {"chat_template": source}), "a")
