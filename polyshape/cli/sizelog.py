"""Reads a log of sizes: CSV, TSV, JSON Lines, or one number a line."""

from __future__ import annotations

import csv
import decimal
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.errors import SpecError, Suggestion

Line = tuple[int, str]
Row = tuple[int, dict[str, Any]]
_LIKELY = ("size", "length", "len", "seq", "seq_len", "tokens")
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]*)?([eE][-+]?[0-9]{1,3})?")
_STARTS_AS_NUMBER = re.compile(r"[-+.]?[0-9]")
_SPREADSHEET_ERROR = re.compile(r"#(N/A\b|NAME\?|[A-Z/0]+!)")


def _is_comment(text: str) -> bool:
    return text.startswith(("#", "//")) and not _SPREADSHEET_ERROR.match(text)


def _without_titles(lines: Sequence[Line], column: str | None) -> Sequence[Line]:
    """The lines from the header on, where it is plain that those above it are titles.

    The header is the last line before the first size. Since that could also be a bad first row, it
    must name the column of sizes, or have more cells than each line above it.
    """
    names = {*_LIKELY, column.lower()} if column else set(_LIKELY)
    above: list[tuple[int, list[str]]] = []
    for i, (_, text) in enumerate(lines):
        cells = [cell.strip(' "').lower() for cell in re.split(r"[\t;,|]", text)]
        if _is_comment(text) or not any(cells):
            continue
        if any(_size(cell) is not None for cell in cells):
            break
        above.append((i, cells))
    else:
        return lines
    if len(above) < 2:
        return lines
    (start, header), titles = above[-1], [cells for _, cells in above[:-1]]
    if any(map(_STARTS_AS_NUMBER.match, header)):
        return lines
    if names & set(header):
        return lines[start:]
    width = sum(map(bool, header))
    is_wider = all(cells[0] and sum(map(bool, cells)) < width for cells in titles)
    return lines[start:] if is_wider and not any(names & set(t) for t in titles) else lines


def _maybe_title(number: int) -> Suggestion:
    return Suggestion(f"if line {number} is a title, remove it or start it with #.")


def _json_rows(lines: Sequence[Line]) -> Iterator[Row]:
    """Values one after another, or one list of them."""
    lines = [line for line in lines if not _is_comment(line[1])]
    text, decoder = "\n".join(line for _, line in lines), json.JSONDecoder()
    listed = text.lstrip().startswith("[") and not re.search(r"\]\s*\n\s*\[", text)
    gap = re.compile(r"[\s,]*")
    position, line, end = text.index("[") + 1 if listed else 0, 0, len(text.rstrip())
    if listed and text[end - 1] == "]":
        end -= 1
    counted = 0
    while (position := gap.match(text, position).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError):
            raise SpecError(
                f"Line {lines[line][0]} is not JSON: {lines[line][1][:60]!r}."
            ) from None
        cells = value if isinstance(value, list) else [value]
        yield lines[line][0], value if isinstance(value, dict) else _numbered(cells)


def _numbered(cells: Sequence[object]) -> dict[str, Any]:
    return {str(i): cell for i, cell in enumerate(cells, 1)}


def _table_rows(lines: Sequence[Line], column: str | None) -> Iterator[Row]:
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0][1].strip(" "), re.IGNORECASE):
        delimiter, lines = declared[1], _without_titles(lines[1:], column)
    else:
        lines = _without_titles(lines, column)
        unquoted = re.sub(r'"[^"]*"', "", lines[0][1])
        delimiter = next((d for d in "\t;,|" if d in unquoted), "\t")
        if delimiter not in unquoted and all(
            " " in text.strip() or _is_comment(text) for _, text in lines[:9]
        ):
            delimiter, lines = " ", [(n, " ".join(text.split())) for n, text in lines]
    split = functools.partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    header: list[str] | None = None
    pending, number = iter(lines), 0
    is_first = True
    try:
        for number, text in pending:
            if _is_comment(text):  # Unless it is a whole row, such as `#hashtag,300`.
                rest = next(split([text]))[1:]
                if len(rest) + 1 != len(header or ()) or all(_size(c) is None for c in rest):
                    continue
            # A quoted cell may go on over the next lines.
            raw = next(split(itertools.chain([text], (more for _, more in pending))))
            cells = [cell.strip() for cell in raw]
            if not any(cells):
                continue
            if header is None:
                if not any(
                    _STARTS_AS_NUMBER.match(c) or _SPREADSHEET_ERROR.match(c) for c in cells
                ):
                    header = [
                        c if c and cells.count(c) == 1 else str(i) for i, c in enumerate(cells, 1)
                    ]
                    continue
                header = list(_numbered(cells))
            if any(cells[len(header) :]):
                raise SpecError(
                    f"Line {number} has {len(cells)} columns, not {len(header)} as line "
                    f"{lines[0][0]} has.",
                    *([_maybe_title(lines[0][0])] if is_first else []),
                )
            is_first = False
            yield number, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise SpecError(f"Line {number} cannot be read: {error}.") from None


def _size(value: object) -> int | None:
    text = value.strip() if isinstance(value, str) else repr(value)
    if text.isascii() and text.isdigit() and len(text) < 10:
        return int(text)
    # `1,000` is a thousand in some countries and one in others.
    if not _NUMBER.fullmatch(text) or re.fullmatch(r"[1-9][0-9]{0,2}[.,]000", text):
        return None
    number = decimal.Decimal(text.replace(",", "."))
    return int(number) if 0 <= number <= INT32_MAX and number == int(number) else None


def _counts_rows(key: str, cells: Sequence[object]) -> bool:
    """Whether a column names the rows, by its title or by going 0, 1, 2, ... or 1, 2, 3, ..."""
    counting = len(cells) > 2 and any(
        all(_size(cell) == i for i, cell in enumerate(cells, first)) for first in (0, 1)
    )
    return counting or bool(re.fullmatch(r"(.*[_ ])?(id|index|row)", key.lower()))


def _column(rows: Sequence[Row], asked: str | None) -> str:
    keys = list(dict.fromkeys(key for _, cells in rows[:100] for key in cells))
    if asked is not None:
        by_name = {**_numbered(keys), **{key.lower(): key for key in keys}, **{k: k for k in keys}}
        found = by_name.get(asked, by_name.get(asked.lower()))
        if found is None:
            raise SpecError(
                f"There is no column {asked!r}; the columns are {keys}.",
                Suggestion("give its number, from 1. A name with accents needs a log in UTF-8."),
            )
        return str(found)
    columns = {key: [cells.get(key) for _, cells in rows[:100]] for key in keys}
    columns = {key: cells for key, cells in columns.items() if not _counts_rows(key, cells)}
    whole = [key for key, cells in columns.items() if any(_size(c) is not None for c in cells)]
    for candidates in (keys, [key for key in keys if key.lower() in _LIKELY], whole, [*columns]):
        if len(candidates) == 1:
            return candidates[0]
    raise SpecError(
        f"Cannot tell which column holds the sizes: there are {keys}.",
        Suggestion("name it with --column, or give its number, counting from 1."),
    )


def read(data: bytes, column: str | None = None) -> tuple[str, list[int]]:
    """The column's name, and its sizes. Blank lines, and comments after # or //, are skipped."""
    # UTF-8, -16 or -32. Of a code page only the ASCII is kept, which is all that a size has.
    whole = data.decode(json.detect_encoding(data), "replace")
    if re.match(r".*\n?\x00", whole):  # Further on, one may be a stray in a cell of text.
        raise SpecError(
            "The log has NUL bytes in line 1: it is not text, or its encoding cannot be told.",
            Suggestion("unpack it if it is compressed, or save it as CSV in UTF-8."),
        )
    numbered = enumerate(re.split(r"\r\n|\r|\n", whole.rstrip("\x1a")), 1)
    filled = ((n, text) for n, text in numbered if text.strip())
    lines = list(itertools.dropwhile(lambda line: _is_comment(line[1]), filled))
    if not lines:
        raise SpecError("The log holds no sizes.")
    is_json = lines[0][1].lstrip().startswith(("{", "["))
    rows = list(_json_rows(lines) if is_json else _table_rows(lines, column))
    if not rows:
        raise SpecError("The log holds no sizes.")
    number, last = rows[-1]
    if any(re.fullmatch(r"(grand )?total:?|sum", str(cell).lower()) for cell in last.values()):
        raise SpecError(f"Line {number} is a total, not a size.", Suggestion("remove it."))
    key = _column(rows, column)
    sizes: list[int] = []
    for number, cells in rows:
        size = _size(cells.get(key))
        if size is None:
            found = repr(cells[key])[:60] if cells.get(key, "") != "" else "nothing"
            fixes = [Suggestion(f"write a whole number from 0 to {INT32_MAX}, with no separators.")]
            # It may be the header, under a title that was taken for the header or for a row.
            is_sure = is_json or sizes or key.lower() in _LIKELY
            if not (is_sure or _STARTS_AS_NUMBER.match(cells.get(key, ""))):
                fixes.append(_maybe_title(lines[0][0]))
            raise SpecError(f"Line {number} has {found} in column {key!r}.", *fixes)
        sizes.append(size)
    return key, sizes
