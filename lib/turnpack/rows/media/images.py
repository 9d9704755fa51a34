"""Pairs a row's images with their places in its messages, and says which files and URLs may be read."""

import base64
import http.client
import io
import os
import re
import urllib.parse
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnpack.errors import DataError
from turnpack.rows.coerce import as_list, is_blank, is_image, is_list
from turnpack.rows.limits import MAX_IMAGE_PIXELS, MAX_MESSAGES, MAX_ROW_BYTES, wrong_type
from turnpack.rows.messages.keys import RESULT
from turnpack.rows.messages.weights import text_part
from turnpack.values import Picture

if TYPE_CHECKING:
    import PIL.Image

TAG = "<image>"  # how data sets mark an image's place in their text
_JSON_LIST = re.compile(r'\s*\[\s*["{\]]')
_REMOTE = re.compile(r"(?!file:)[a-z][a-z0-9]+://")
_FETCH_SECONDS = 30


class AllowedPath(str):
    """A path that a `Normalize` has allowed. No data file can hold one, so `Render` need not check it again."""

    __slots__ = ()


@dataclass(frozen=True)
class Access:
    """Where relative paths start, and what may be read beyond that folder."""

    folder: str | os.PathLike[str]
    allow_urls: bool
    allow_any_path: bool


def attach_images(messages: list[dict[str, Any]], cells: dict[str, Any], access: Access) -> None:
    """Gives every image part of `messages` its Picture, using up the row's `image` or `images` column."""
    has_tags = ("image" in cells or "images" in cells) and not _image_parts(messages)
    given = _take_column(cells)
    if has_tags and _mark_places(messages, "user") < len(given):  # else a tag in a result is the tool's own text
        _mark_places(messages, "tool")
    parts = _image_parts(messages)
    waiting = [part for _, part in parts if part["image"] is None]
    indices = [part["index"] for part in waiting]
    if all(type(index) is int for index in indices) and sorted(indices) == list(range(len(given))):
        given = [given[index] for index in indices]
    if len(waiting) != len(given):
        raise DataError(
            f"The row has {len(given)} image(s) in its column and {len(waiting)} placeholder(s) for them. "
            f'Write one {TAG} or one {{"type": "image"}} part for each, in a message of the user or a tool, or rename '
            "a column that holds no images.",
            reason="image count",
        )
    for part, picture in zip(waiting, given, strict=True):
        part["image"] = picture
    for index, part in parts:
        try:
            part["image"] = _picture(part["image"], access)
        except DataError as error:
            error.index = index
            raise
        del part["index"]


def allow_paths(messages: Sequence[Any]) -> None:
    """Marks the paths of images that `attach_images` has checked."""
    for _, part in _image_parts(messages):
        if isinstance(part["image"], str):
            part["image"] = AllowedPath(part["image"])


def has_allowed_path(messages: Any) -> bool:
    """Whether a `Normalize` has made these messages, whatever a step has done to them since."""
    contents: Any = (message.get("content") for message in messages if isinstance(message, Mapping))
    parts = (part for content in contents if is_list(content) for part in content if isinstance(part, Mapping))
    return any(isinstance(part.get("image"), AllowedPath) for part in parts)


def open_image(picture: Picture) -> "PIL.Image.Image":
    """The decoded image: upright, in RGB, and on white where it is transparent."""
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError:
        raise ImportError("Images need Pillow. Install turnpack with its `images` extra.") from None

    name = picture if isinstance(picture, str) else f"of {len(picture):,} bytes"
    try:
        with Image.open(picture if isinstance(picture, str) else io.BytesIO(picture)) as image:
            if image.width * image.height <= MAX_IMAGE_PIXELS:
                return _as_seen(image)
    except Image.DecompressionBombError:
        pass
    except FileNotFoundError:
        raise _missing(name) from None
    except (OSError, ValueError, SyntaxError) as error:
        why = "it is in no known image format" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(f"The image {name} cannot be read: {why}. Replace it.", reason="broken image") from None
    raise _too_many_pixels(name)


def _as_seen(image: "PIL.Image.Image") -> "PIL.Image.Image":
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        clear = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        if clear.getchannel("A").getextrema() != (255, 255):
            return Image.alpha_composite(Image.new("RGBA", clear.size, "white"), clear).convert("RGB")
        image = clear
    return image.convert("RGB")


def _take_column(cells: dict[str, Any]) -> list[Any]:
    pictures = []
    for cell in (cells.pop(name, None) for name in ("image", "images")):
        if not is_blank(cell):
            several = _JSON_LIST.match(cell) if isinstance(cell, str) else is_list(cell)
            pictures += as_list(cell, "The column of images") if several else [cell]
    return pictures


def _image_parts(messages: Sequence[dict[str, Any]]) -> list[tuple[int, dict[str, Any]]]:
    return [
        (index, part)
        for index, message in enumerate(messages)
        if isinstance(message["content"], list)
        for part in message["content"]
        if part["type"] == "image"
    ]


def _mark_places(messages: list[dict[str, Any]], role: str) -> int:
    """Turns each tag in this role's text into an image part, and counts them. A line break beside a tag goes too."""
    count = 0
    for message in (message for message in messages if message["role"] == role):
        parts = [text_part(content)] if isinstance(content := message["content"], str) else content
        if tags := sum(part["text"].count(TAG) for part in parts):
            if tags > MAX_MESSAGES // 2:
                raise DataError(f"A message has {tags:,} {TAG} tags. Split the row.", reason="too large")
            message["content"] = [
                {"type": "image", "image": None, "index": None} if TAG in piece else part | {"text": piece}
                for part in parts
                for piece in re.split(rf"(\n?{TAG}\n?)", part["text"])
                if piece
            ]
            message.pop(RESULT, None)
            count += tags
    return count


def _picture(value: Any, access: Access) -> Picture:
    if isinstance(value, Mapping):  # the Image feature of `datasets`, or OpenAI's `image_url`
        value = next((value[key] for key in ("bytes", "path", "url") if value.get(key) is not None), None)
    if isinstance(value, bytes | bytearray):
        return _within_limit(bytes(value))
    if is_image(value):
        return _within_limit(_encoded(value))
    if not isinstance(value, str | Path):
        raise wrong_type("The image", value, "a path, bytes or a PIL image")
    location = str(value)
    if location.startswith("data:"):
        try:
            data = base64.b64decode(location.partition(",")[2])
        except ValueError:
            raise DataError("The image's data URL is not base64. Encode it again.", reason="broken image") from None
        return _within_limit(data)
    if location.lower().startswith(("http://", "https://")):
        return _fetched(location, access)
    if _REMOTE.match(location):
        raise DataError(f"The image {location!r:.200} is remote. Download it, and give its path.", reason="image URL")
    return _local(urllib.parse.unquote(location[7:]) if location.startswith("file://") else location, access)


def _encoded(image: Any) -> bytes:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise _too_many_pixels(f"of {image.width}x{image.height}")
    try:
        _as_seen(image).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise DataError(f"The image cannot be read: {error}. Replace it.", reason="broken image") from None
    return buffer.getvalue()


def _local(location: str, access: Access) -> str:
    try:
        folder = Path(access.folder).expanduser().resolve()
        path = (folder / location).resolve()
        inside, exists = path.is_relative_to(folder), path.is_file()
    except (OSError, ValueError, RuntimeError):
        raise _missing(f"{location!r:.100}") from None
    if not inside and not access.allow_any_path:
        raise DataError(
            f"The image {location!r:.200} lies outside {folder}. Give prepare() or Normalize a media_folder= that "
            "holds it, or allow_any_path=True.",
            reason="image outside the folder",
        )
    if not exists:
        raise _missing(str(path))
    return str(path)


def _fetched(url: str, access: Access) -> bytes:
    if not access.allow_urls:
        raise DataError(
            f"The image is the URL {url!r:.200}. To fetch it, give prepare() or Normalize allow_urls=True.",
            reason="image URL",
        )
    try:
        with urllib.request.urlopen(url, timeout=_FETCH_SECONDS) as response:
            data = response.read(MAX_ROW_BYTES + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(f"Fetching {url!r:.200} failed: {error}. Check the URL.", reason="missing image") from None
    return _within_limit(data)


def _within_limit(data: bytes) -> bytes:
    if len(data) > MAX_ROW_BYTES:
        text = f"The image is larger than the limit of {MAX_ROW_BYTES >> 20} MiB. Scale it down."
        raise DataError(text, reason="huge image")
    return data


def _too_many_pixels(name: str) -> DataError:
    text = f"The image {name} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
    return DataError(text, reason="huge image")


def _missing(name: str) -> DataError:
    return DataError(f"The image {name} does not exist. Check the path and media_folder=.", reason="missing image")
