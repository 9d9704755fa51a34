"""Images: their tokens follow from their sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

from turnpack.rows.media.image import open_image, pillow
from turnpack.values import ImageShape, MediaFile


class Images:
    """The `Modality` of images."""

    def measure(self, source: Any, part: Mapping[str, Any]) -> ImageShape:
        return ImageShape(*open_image(source).size)

    def blank(self, shapes: Sequence[ImageShape]) -> dict[str, Any]:
        return {"images": [[pillow().Image.new("RGB", shape) for shape in shapes]]}

    def decoded(self, sources: Sequence[MediaFile], shapes: Sequence[ImageShape]) -> dict[str, Any] | None:
        images = [open_image(source) for source in sources]
        return {"images": [images]} if [image.size for image in images] == list(shapes) else None
