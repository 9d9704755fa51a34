"""The small part of the work that differs between images, audio and video."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar

from turnpack.values import MediaSource

Shape = TypeVar("Shape")


class Modality(Protocol[Shape]):
    """One kind of media, for one processor. A shape is all that the tokens depend on."""

    def measure(self, source: MediaSource, part: Mapping[str, Any]) -> Shape:
        """Reads no more of it than it must. Raises `DataError` if it cannot be used."""

    def blank(self, shapes: Sequence[Shape]) -> dict[str, Any]:
        """The processor's arguments for empty media of these shapes."""

    def decoded(self, sources: Sequence[Any], shapes: Sequence[Shape]) -> dict[str, Any] | None:
        """The processor's arguments for these media, or `None` if they no longer have these shapes."""
