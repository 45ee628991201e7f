"""Writes docs/api.md from the docstrings: `python -m tests.project.api_reference`."""

import inspect
import re

import polyshape as ps
from polyshape._compare import Comparison
from polyshape._jit import Jitted
from polyshape._model import Specialized
from polyshape.runtime.executables.store import Stats
from polyshape.runtime.explain import DimReport, Explanation
from polyshape.runtime.view import View
from tests.harness import ROOT

PAGE = ROOT / "docs" / "api.md"
RETURNED = [Comparison, DimReport, Explanation, Jitted, Specialized, Stats, View]
# Users make these themselves.
CONSTRUCTED = [ps.Dim, ps.Padded]


def _signature(fn):
    listed = inspect.signature(fn).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in listed if p.name != "self"]
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", str(inspect.Signature(plain)))


def _text(thing):
    assert thing.__doc__, f"{thing} has no docstring"
    text = re.sub(
        r"^(Args|Attributes|Returns|Raises):$",
        r"\1:\n",
        inspect.cleandoc(thing.__doc__),
        flags=re.M,
    )
    text = re.sub(r"^    (\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ {4,}", "  ", text, flags=re.M)


def _entry(name, thing):
    has_call = not inspect.isclass(thing) or thing in CONSTRUCTED
    yield f"### `{name}{_signature(thing) if has_call else ''}`\n\n{_text(thing)}"
    if inspect.isclass(thing):
        for key, member in vars(thing).items():
            if key.startswith("_"):
                continue
            if inspect.isfunction(member):
                yield f"#### `{thing.__name__}.{key}{_signature(member)}`\n\n{_text(member)}"
            elif isinstance(member, property):
                yield f"#### `{thing.__name__}.{key}`\n\n{_text(member)}"


def render():
    parts = [
        "# API reference",
        "Generated from the docstrings by `python -m tests.project.api_reference`. The one other"
        "\npublic name is `polyshape.serving.ray.application`, for [the server](server.md).",
    ]
    for prefix, module in (("ps", ps), ("ps.buckets", ps.buckets), ("ps.ops", ps.ops)):
        parts.append(f"## `{prefix}`")
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            if not inspect.ismodule(getattr(module, name)):
                parts += _entry(f"{prefix}.{name}", getattr(module, name))
    parts.append("## What these return")
    for cls in RETURNED:
        parts += _entry(cls.__name__, cls)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
