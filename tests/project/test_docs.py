"""Runs each page's snippets in order, in one namespace, and checks its links."""

import contextlib
import re
import shlex
import sys

import pytest

from polyshape.cli.main import main
from tests.harness import ROOT
from tests.project import api_reference
from tests.serving.client import serve

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


@pytest.mark.parametrize(
    "name", [n for n, page in PAGES.items() if "```python" in page.read_text()]
)
def test_snippets(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    blocks = re.findall(r"```(python|sh)\n(.*?)```", PAGES[name].read_text(), re.DOTALL)
    namespace, address = {}, "127.0.0.1:8000"
    with contextlib.ExitStack() as stack:
        for i, (language, text) in enumerate(blocks):
            if language == "python":
                file = tmp_path / f"snippet{i}.py"
                file.write_text(text.replace("127.0.0.1:8000", address))
                exec(compile(file.read_text(), str(file), "exec"), namespace)
                continue
            for words in (shlex.split(line, comments=True) for line in text.splitlines()):
                if words[:2] == ["polyshape", "serve"]:
                    address = stack.enter_context(serve(tmp_path / words[2])).address
                elif words[0] == "polyshape":
                    assert main(words[1:]) == 0


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    assert name == "README.md" or f"(docs/{name})" in PAGES["README.md"].read_text()


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text() == api_reference.render()


def test_troubleshooting_quotes_real_messages():
    files = (ROOT / "polyshape").rglob("*.py")
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text() for file in files))
    quotes = re.findall(r"^\| `(.*?)` \|", PAGES["troubleshooting.md"].read_text(), re.MULTILINE)
    assert len(quotes) > 20
    assert [
        part for quote in quotes for part in quote.split("…") if part.strip() not in source
    ] == []
