"""Remembers what a processor writes for media of given shapes, so that it need not run for every row."""

import bisect
from collections.abc import Sequence

from turnpack.chat.media.placeholders import Replacement
from turnpack.values import AudioShape, MediaShape, VideoShape

_MOST = 4096


class ReplacementMemo:
    """A video is never kept, as few have the same shape and its frames are not computed anyway."""

    def __init__(self) -> None:
        self._known: dict[tuple[MediaShape, ...], Sequence[Replacement]] = {}
        self._lone_clips: list[MediaShape] = []  # sorted

    def get(self, shapes: tuple[MediaShape, ...]) -> Sequence[Replacement] | None:
        """A longer clip has no fewer tokens. So one between two that have the same tokens has those too."""
        if shapes in self._known or not _is_lone_clip(shapes):
            return self._known.get(shapes)
        at = bisect.bisect(self._lone_clips, shapes[0])
        around = [self._known.get((shape,)) for shape in self._lone_clips[max(at - 1, 0) : at + 1]]
        return around[0] if len(around) == 2 and around[0] == around[1] else None

    def put(self, shapes: tuple[MediaShape, ...], replacements: Sequence[Replacement]) -> None:
        if any(isinstance(shape, VideoShape) for shape in shapes):
            return
        if len(self._known) >= _MOST:
            self._known, self._lone_clips = {}, []
        self._known[shapes] = replacements
        if _is_lone_clip(shapes):
            bisect.insort(self._lone_clips, shapes[0])


def _is_lone_clip(shapes: tuple[MediaShape, ...]) -> bool:
    return len(shapes) == 1 and isinstance(shapes[0], AudioShape)
