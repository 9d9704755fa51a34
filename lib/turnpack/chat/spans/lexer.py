"""Text in the pieces that matter to a template: its tags, the strings that it looks for, special tokens."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator

_TAG_SHAPE = r"<[^\s<>]{1,40}>|\[/?[A-Z_]{3,30}\]"


class StringFinder:
    """Finds any of some strings, the longest first, and is quick on text that has none."""

    def __init__(self, strings: Iterable[str]) -> None:
        ordered = sorted(set(strings) - {""}, key=lambda string: (string[:2], -len(string), string))
        self.strings = ordered
        by_initial = itertools.groupby(ordered, lambda string: string[0])
        self._beginnings = [(initial, os.path.commonprefix(list(group))) for initial, group in by_initial]
        groups = [
            f"{re.escape(head)}(?:{'|'.join(re.escape(string[2:]) for string in group)})"
            for head, group in itertools.groupby(ordered, lambda string: string[:2])
        ]
        self.pattern = re.compile(f"({'|'.join(reversed(groups)) or '(?!)'})")

    def found_in(self, text: str) -> bool:
        for initial, beginning in self._beginnings:
            if initial in text and beginning in text:  # one character is far quicker to look for than several
                return self.pattern.search(text) is not None
        return False


class Lexer:
    """Splits text for one template and tokenizer.

    A *tag* is an added token that the template writes, or anything shaped like one. A *piece* is a tag, a
    word or another character that is not white space. Texts are compared piece by piece, since `<|user|>`
    and `<|assistant|>` share nothing, though they begin alike.
    """

    def __init__(self, tags: Collection[str], searched: Collection[str]) -> None:
        tag = f"{StringFinder(tags).pattern.pattern}|{_TAG_SHAPE}"
        self.tag = re.compile(tag)
        self._piece = re.compile(rf"{tag}|\w+|\S")
        self.searched = StringFinder(searched)

    def pieces(self, text: str, start: int = 0, stop: int | None = None) -> Iterator[re.Match[str]]:
        return self._piece.finditer(text, start, len(text) if stop is None else stop)

    def shared(self, text: str, other: str) -> int:
        """The end in `text` of the pieces with which both begin."""
        end = 0
        for ours, theirs in zip(self.pieces(text), self.pieces(other), strict=False):
            if ours[0] != theirs[0]:
                break
            end = ours.end()
        return end

    def frame(self, text: str) -> list[str]:
        """`[edge, run, edge, ..., run, edge]`: runs of plain text, between what a template may act on.

        That is white space at either end, and the strings that it looks for with the white space beside them.
        """
        parts = [""]
        for position, chunk in enumerate(self.searched.pattern.split(text) if self.searched.found_in(text) else [text]):
            if position % 2 or not (run := chunk.strip()):
                parts[-1] += chunk
            else:
                lead = len(chunk) - len(chunk.lstrip())
                parts[-1] += chunk[:lead]
                parts += run, chunk[lead + len(run) :]
        return parts
