"""JSON Lines, JSON arrays and pandas' layouts. Rows keep their numbers and keys as written."""

import codecs
import contextlib
import io
import itertools
import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from turnpack.errors import DataError
from turnpack.formats.ordinary import column_name
from turnpack.limits import DECODER, MAX_ROW_BYTES, brief, check_json_size, not_utf8, parse_json, too_deep, too_large
from turnpack.read.row_blocks import (
    BLOCK_BYTES,
    Block,
    Records,
    each_or_its_fault,
    in_blocks,
    object_blocks,
    undecoded,
)
from turnpack.values import Ints, Origin

CHANGED = "changed file"
_decode = msgspec.json.Decoder().decode
_SPACE: Any = re.compile(r"[\s\ufeff]*")
_DATA = re.compile(r'"data"\s*:\s*\[(?=\s*[{\]])', re.IGNORECASE)
_FRAME = re.compile(r'\s*\{\s*("[^"]*"\s*:\s*\{|"(columns|index|data)"\s*:\s*\[)')
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_NO_LABELS = frozenset({"role", "content", "from", "value", "type", "chosen", "rejected"})  # keys within one row
_HEAD = 2**20  # characters, within which a document's rows must begin
_LONGEST_WORD = 16  # a literal or an escape that the end of the buffer cuts fails at most this far from that end


@dataclass
class JsonTexts(Records):
    """One JSON text a row."""

    texts: Sequence[bytes]

    def __post_init__(self) -> None:
        self.nbytes = sum(map(len, self.texts))

    def __len__(self) -> int:
        return len(self.texts)

    def rows(self, indices: range) -> list[Any]:
        return _all_parsed(self.texts[indices.start : indices.stop])

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(b"\n".join(self.texts))


@dataclass(frozen=True)
class OnDisk(Records):
    """Lines of a local file of `size` bytes. A lazy source keeps only the start, the stop and a checksum of each."""

    path: str
    size: int
    index: Ints

    def __len__(self) -> int:
        return len(self.index)

    def rows(self, indices: range) -> list[Any]:
        entries = self.index[indices.start : indices.stop].tolist()
        first, last = entries[0][0], entries[-1][1]
        try:
            descriptor = os.open(self.path, os.O_RDONLY)  # a file object would take as long as the rest of a row
            try:
                size, data = os.fstat(descriptor).st_size, os.pread(descriptor, last - first, first)
            finally:
                os.close(descriptor)
            lines = [data[start - first : stop - first] for start, stop, _ in entries]
            if size == self.size and list(map(xxhash.xxh32_intdigest, lines)) == [entry[2] for entry in entries]:
                return _all_parsed(lines)
            why = "its rows are others" if size == self.size else "its size is another"
        except OSError as error:
            why = str(error)
        text = f"The file has changed since source() indexed it: {why}. Call source() again."
        return [DataError(text, reason=CHANGED)] * len(indices)


def _all_parsed(lines: Sequence[bytes]) -> list[Any]:
    if max(map(len, lines), default=0) < BLOCK_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            return list(map(_decode, lines))
    return each_or_its_fault(_parsed, lines)


def _parsed(line: bytes) -> Any:
    """`json` is slower than msgspec, but also reads NaN and half an emoji, and its errors say more."""
    if len(line) < BLOCK_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            return _decode(line)
    if len(line := line.removesuffix(b"\n")) > MAX_ROW_BYTES:
        raise too_large()
    try:
        return parse_json(line.decode("utf-8-sig"), "The line")
    except UnicodeDecodeError as error:
        raise not_utf8(error.object[error.start]) from None


def json_blocks(
    stream: io.BufferedReader, name: str, expected: Collection[str], kind: str, local: str | None
) -> Iterator[Block]:
    """With `local`, the stream's own uncompressed file, blocks of JSON Lines refer to it and hold no text."""
    if _has_one_row_a_line(stream.peek(), claimed=kind in ("jsonl", "ndjson")):
        return _line_blocks(stream, name, local)
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")  # a bad byte is its row's fault
    return _document_blocks(text, name, expected)


def _has_one_row_a_line(head: bytes, *, claimed: bool) -> bool:
    """Tells JSON Lines from a JSON document, as files of either kind come under either extension."""
    lines = filter(bytes.strip, (line.removeprefix(codecs.BOM_UTF8) for line in io.BytesIO(head)))
    first, second = next(lines, b"").strip(), next(lines, b"").rstrip()
    if first[:1] + first[-1:] in (b"{}", b"[]") and second.lstrip()[:1] in (b"{", b"["):
        return True
    if claimed and first != b"[" and second[:1] + second[-1:] == b"{}":  # the first row alone is broken
        return True
    opens_document = first == b"{" or first.startswith(b"[") or (first.startswith(b"{") and first.endswith(b"["))
    return claimed and not opens_document and b"}\r{" not in first


def _line_blocks(stream: IO[bytes], name: str, local: str | None) -> Iterator[Block]:
    line, offset = 1, 0
    while data := stream.read(BLOCK_BYTES):
        texts = io.BytesIO(data).readlines()
        rest = b"" if data.endswith(b"\n") else stream.readline(MAX_ROW_BYTES + 2)
        texts[-1] += rest
        size = len(data) + len(rest)
        while len(rest) > MAX_ROW_BYTES and not rest.endswith(b"\n"):  # pass over a row that is too large
            size += len(rest := stream.readline(MAX_ROW_BYTES + 2))
        if filled := [index for index, text in enumerate(texts) if text.removeprefix(codecs.BOM_UTF8).lstrip()]:
            has_gaps = len(filled) < len(texts)
            if local:
                edges = np.cumsum([offset, *map(len, texts)])
                index = np.column_stack([edges[:-1], edges[1:], list(map(xxhash.xxh32_intdigest, texts))])
                records: Records = OnDisk(local, os.path.getsize(local), index[filled] if has_gaps else index)
            else:
                records = JsonTexts([texts[index] for index in filled] if has_gaps else texts)
            yield Block(
                records, name, [line + index for index in filled] if has_gaps else range(line, line + len(texts))
            )
        line, offset = line + len(texts), offset + size


class _Item(NamedTuple):
    line: int
    text: str
    value: Any


def _document_blocks(stream: IO[str], name: str, expected: Collection[str]) -> Iterator[Block]:
    """The items of an array, objects that follow each other, the `data` of a single object, or a DataFrame's rows."""
    head = stream.read(_HEAD)
    opening = _opening(head, expected)
    may_be_frame = not opening and _FRAME.match(head)
    items = _items(stream, head, opening, name, expected, sys.maxsize if may_be_frame else MAX_ROW_BYTES)
    if may_be_frame:
        first = list(itertools.islice(items, 2))
        if len(first) == 1 and (rows := _frame_rows(first[0].value, expected)) is not None:
            for line, text in enumerate(first[0].text.split("\n"), first[0].line):
                if error := undecoded(text):
                    raise error.at(Origin(0, name, line))
            yield from object_blocks(rows, name)
            return
        items = itertools.chain(first, items)
    for is_squad, alike in itertools.groupby(items, lambda item: "{" in opening and _is_squad_article(item)):
        if is_squad:
            yield from object_blocks((row for item in alike for row in _squad_rows(item.value)), name)
            continue
        for some in in_blocks(((line, text) for line, text, _ in alike), lambda item: len(item[1])):
            texts = JsonTexts([text.encode(errors="surrogateescape") for _, text in some])
            yield Block(texts, name, [line for line, _ in some])


def _opening(head: str, expected: Collection[str]) -> str:
    """The text up to the bracket before the first row. An object with one of the `expected` keys is a row itself."""
    if head.startswith("[", start := _SPACE.match(head).end()):
        return head[: start + 1]
    for found in itertools.islice(_DATA.finditer(head), 16):
        with contextlib.suppress(DataError):  # this `data` is not at the top
            keys = parse_json(head[start : found.end()] + "]}", "")
            return "" if any(key.lower() in expected for key in keys) else head[: found.end()]
    return ""


def _items(
    stream: IO[str], text: str, opening: str, name: str, expected: Collection[str], limit: int
) -> Iterator[_Item]:
    """The values after `opening`, with little more than one of them in memory. `text` is what is read so far.

    They are parsed by `json`, as msgspec would need the whole file, and refuse it for a single NaN.
    A fault in the syntax ends the reading, as nothing tells where the next row begins.
    """
    line, start, after = 1, 0, len(opening)
    while True:
        before, start = start, _SPACE.match(text, after).end()
        line += text.count("\n", before, start)
        try:
            try:
                value, stop, after = _value_at(text, start, in_array=bool(opening))
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(text) - error.pos < _LONGEST_WORD
                if is_cut and (longer := _read_on(stream, text[start:], limit)):
                    text, start, after = longer, 0, 0
                    continue
                if opening and text.startswith("]", start):
                    _check_ending(text[start + 1 :] + stream.read(MAX_ROW_BYTES), opening, expected)
                elif opening or start < len(text):
                    line += text.count("\n", start, error.pos)
                    raise _broken(error.msg.removesuffix(" at"), text[error.pos : error.pos + 40]) from None
                return
        except DataError as error:
            raise error.at(Origin(0, name, line)) from None
        yield _Item(line, text[start:stop], value)


def _value_at(text: str, start: int, *, in_array: bool) -> tuple[Any, int, int]:
    """The value, where it ends, and where its comma does."""
    try:
        value, stop = DECODER.raw_decode(text, start)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise error if isinstance(error, json.JSONDecodeError) else _broken(str(error), text[start:][:40]) from None
    after = _SPACE.match(text, stop).end()
    if in_array and not text.startswith((",", "]"), after):
        raise json.JSONDecodeError("Expecting ','", text, after)
    return value, stop, after + (in_array and text[after] == ",")


def _read_on(stream: IO[str], held: str, limit: int) -> str | None:
    """The text of an unfinished value with more of the file, if there is more."""
    if len(held) > limit:
        raise too_large()
    if not (more := stream.read(max(BLOCK_BYTES, min(len(held), limit + 1 - len(held))))):
        return None
    held += more
    if limit == MAX_ROW_BYTES:
        check_json_size(held, "The row")
    return held


def _check_ending(rest: str, opening: str, expected: Collection[str]) -> None:
    if "{" in opening:
        for key in parse_json('{"":[]' + rest, "What follows the rows under `data`"):
            if key.lower() in {"data", *expected}:
                text = f"The file has {brief(key)} beside its rows under `data`. Move it into each row."
                raise DataError(text, reason="unknown shape")
    elif len(rest) >= MAX_ROW_BYTES or not _SPACE.fullmatch(rest):
        raise _broken('text follows its rows; for one row a line, write {"messages": [...]}', rest.lstrip()[:40])


def _broken(why: str, near: str) -> DataError:
    text = f"The file is not valid JSON: {why}, {f'near {near!r}' if near else 'at the end of the file'}. Correct it."
    return undecoded(near[:1]) or DataError(text, reason="invalid JSON")


def _is_squad_article(item: _Item) -> bool:
    match item.value:
        case {"paragraphs": [{"qas": _}, *_]}:
            return not undecoded(item.text)
    return False


def _squad_rows(article: Any) -> Iterator[Any]:
    """Each question becomes a row, as on the Hub."""
    for paragraph in article["paragraphs"]:
        match paragraph:
            case {"context": context, "qas": [*questions]} if all(isinstance(one, dict) for one in questions):
                yield from ({"title": article.get("title"), "context": context, **one} for one in questions)
            case _:
                yield DataError("A SQuAD paragraph lacks `context` or a list `qas`. Add them.", reason="missing column")


def _frame_rows(table: Mapping[str, Any], expected: Collection[str]) -> Iterator[Any] | None:
    """The rows of `to_json`'s orients `columns`, `index` and `split`; `None` if the object is something else."""
    if isinstance(columns := table.get("columns"), list) and isinstance(table.get("data"), list):
        return (_split_row(list(map(str, columns)), cells) for cells in table["data"])
    if not all(isinstance(cells, dict) and cells for cells in table.values()):
        return None
    inner = dict.fromkeys(key for cells in table.values() for key in cells)
    is_full = all(len(cells) == len(inner) for cells in table.values())

    def are_columns(names: Iterable[str]) -> bool:
        return any(column_name(name).lower() in expected for name in names)

    def is_index(labels: Collection[str], others: Collection[str]) -> bool:
        if all(map(_NUMBER.fullmatch, labels)):
            return True
        return is_full and are_columns(others) and not are_columns(labels) and _NO_LABELS.isdisjoint(labels)

    if is_index(inner, table):
        return ({name: cells.get(label) for name, cells in table.items()} for label in inner)
    return iter(table.values()) if is_index(table, inner) else None


def _split_row(names: list[str], cells: Any) -> Any:
    if isinstance(cells, list) and len(cells) == len(names) == len(set(names)):
        return dict(zip(names, cells, strict=True))
    text = "The row needs one cell for each name in `columns`, and those names must differ. Correct it."
    return DataError(text, reason="wrong type")
