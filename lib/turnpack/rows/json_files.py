"""JSON Lines and JSON arrays, read in bounded memory. Rows keep their numbers and keys as written."""

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import xxhash

from turnpack.errors import DataError
from turnpack.rows.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, object_blocks
from turnpack.rows.limits import MAX_ROW_BYTES, parse_json, too_deep, too_large
from turnpack.values import Ints, Origin

_SPACE = re.compile(r"\s*")
_SPACE_BYTES = np.frombuffer(b" \t\r\n", np.uint8)


@dataclass(frozen=True)
class OnDisk:
    """A local file from `offset` on, sliced like bytes, so that a lazy source keeps only its index."""

    path: str
    offset: int

    def __getitem__(self, part: slice) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.offset + part.start)
            return file.read(part.stop - part.start)


@dataclass(frozen=True)
class JsonTexts:
    """One JSON text a row: `data[starts[i]:stops[i]]`."""

    data: bytes | OnDisk
    starts: Ints
    stops: Ints

    @property
    def nbytes(self) -> int:
        return int(self.stops[-1])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Any:
        start, stop = self.starts.item(index), self.stops.item(index)
        if stop - start > MAX_ROW_BYTES:
            raise too_large()
        try:
            text = self.data[start:stop].decode()
        except UnicodeDecodeError as error:
            raise not_utf8(error) from None
        return parse_json(text.removeprefix("\ufeff"), "The line")

    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.data[0 : self.nbytes])


def not_utf8(error: UnicodeDecodeError) -> DataError:
    text = f"Found the byte {error.object[error.start]:#04x}, which is not UTF-8. Save the file as UTF-8."
    return DataError(text, reason="not UTF-8")


def has_one_row_a_line(stream: IO[bytes], *, claimed: bool) -> bool:
    """Tells JSON Lines from a JSON document, as files of either kind come under either extension."""
    lines = (line.removeprefix(codecs.BOM_UTF8).strip() for line in iter(lambda: stream.readline(BLOCK_BYTES), b""))
    filled = filter(None, lines)
    first, second = next(filled, b""), next(filled, b"")
    if claimed:
        return first != b"{" and not first.startswith(b"[")
    return first.startswith(b"{") and first.endswith(b"}") and second.startswith(b"{")


def line_blocks(stream: IO[bytes], name: str, local: str | None) -> Iterator[Block]:
    """With `local`, the stream's own uncompressed file, the blocks refer to it and hold no text."""
    line, offset = 1, 0
    while data := stream.read(BLOCK_BYTES):
        data += (rest := stream.readline(MAX_ROW_BYTES + 2))
        size = len(data)
        while len(rest) > MAX_ROW_BYTES and not rest.endswith(b"\n"):  # pass over a row that is too large
            size += len(rest := stream.readline(MAX_ROW_BYTES + 2))
        octets = np.frombuffer(data, np.uint8)
        stops = np.flatnonzero(octets == ord("\n"))
        stops = stops if data.endswith(b"\n") else np.append(stops, len(data))
        starts = np.append(0, stops[:-1] + 1)
        filled = np.ones(len(starts), bool)
        for index in np.flatnonzero(np.isin(octets[starts], _SPACE_BYTES) | (octets[starts] > 127)):
            filled[index] = bool(data[starts[index] : stops[index]].removeprefix(codecs.BOM_UTF8).strip())
        if filled.any():
            texts = JsonTexts(OnDisk(local, offset) if local else data, starts[filled], stops[filled])
            lines = range(line, line + len(starts)) if filled.all() else (line + np.flatnonzero(filled)).tolist()
            yield Block(texts, name, lines)
        line, offset = line + len(starts), offset + size


def document_blocks(stream: IO[bytes], name: str) -> Iterator[Block]:
    """The items of an array, objects that follow each other, or the `data` of a single object."""
    scanner = _Scanner(io.TextIOWrapper(stream, "utf-8-sig"), name)
    texts: list[bytes] = []
    lines: list[int] = []
    size = 0
    for count, (line, text, value, alone) in enumerate(scanner.values()):
        if alone and not count and isinstance(value, dict) and isinstance(value.get("data"), list):
            yield from object_blocks(_unwrapped(value["data"]), name)
            return
        texts.append(text.encode())
        lines.append(line)
        size += len(text)
        if size >= BLOCK_BYTES or len(texts) == BLOCK_ROWS:
            yield _block(texts, name, lines)
            texts, lines, size = [], [], 0
    if texts:
        yield _block(texts, name, lines)


def _block(texts: Sequence[bytes], name: str, lines: Sequence[int]) -> Block:
    edges = np.cumsum([0, *map(len, texts)])
    return Block(JsonTexts(b"".join(texts), edges[:-1], edges[1:]), name, lines)


def _unwrapped(items: list[Any]) -> Iterator[Any]:
    """Rows under `data`. SQuAD's own file holds articles there: each question becomes a row as on the Hub."""
    for item in items:
        match item:
            case {"paragraphs": [{"qas": _}, *_] as paragraphs}:
                try:
                    yield from [
                        {"title": item.get("title"), "context": paragraph["context"], **question}
                        for paragraph in paragraphs
                        for question in paragraph["qas"]
                    ]
                except (KeyError, TypeError):
                    yield DataError("A SQuAD paragraph lacks `context` or `qas`. Add them.", reason="missing column")
            case _:
                yield item


class _Scanner:
    """Walks a JSON document one top-level item at a time, with little more than that item in memory."""

    def __init__(self, stream: IO[str], name: str) -> None:
        self._stream, self._name = stream, name
        self._text, self._at, self._line, self._row = "", 0, 1, 0

    def values(self) -> Iterator[tuple[int, str, Any, bool]]:
        """Each item's line, text and value, and whether it ends a file that is no array."""
        try:
            yield from self._array() if self._peek() == "[" else self._sequence()
        except UnicodeDecodeError as error:
            raise not_utf8(error).at(self._origin()) from None
        except DataError as error:
            raise error.at(self._origin()) from None

    def _sequence(self) -> Iterator[tuple[int, str, Any, bool]]:
        while self._peek():
            yield *self._item(), not self._peek()

    def _array(self) -> Iterator[tuple[int, str, Any, bool]]:
        self._at += 1
        while self._peek() != "]":
            yield *self._item(), False
            if self._peek() not in (",", "]"):
                raise self._broken("expected ',' or ']' after a row")
            self._at += self._peek() == ","
        self._at += 1
        if self._peek():
            raise self._broken('text follows the array; for one row a line, write {"messages": [...]}')

    def _item(self) -> tuple[int, str, Any]:
        while True:
            try:
                value, stop = json.JSONDecoder().raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut_short and len(self._text) - self._at > MAX_ROW_BYTES:
                    raise too_large() from None
                if not (cut_short and self._more()):
                    self._advance(error.pos)
                    raise self._broken(error.msg) from None
            except RecursionError:
                raise too_deep() from None
            except ValueError:
                raise self._broken("a number has too many digits") from None
        item = self._line, self._text[self._at : stop], value
        self._advance(stop)
        self._row += 1
        return item

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def _more(self) -> bool:
        more = self._stream.read(max(BLOCK_BYTES, (len(self._text) - self._at) // 2))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _origin(self) -> Origin:
        return Origin(self._row, self._name, self._line)

    def _broken(self, why: str) -> DataError:
        near = self._text[self._at : self._at + 40]
        found = f"near {near!r}" if near else "at the end of the file"
        return DataError(f"The file is not valid JSON: {why}, {found}. Correct it.", reason="invalid JSON")
