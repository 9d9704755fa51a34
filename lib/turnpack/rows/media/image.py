"""Images, decoded with Pillow."""

import io
from typing import TYPE_CHECKING, Any

from turnpack.errors import DataError
from turnpack.rows.coerce import is_image
from turnpack.rows.limits import MAX_IMAGE_PIXELS
from turnpack.rows.media.sources import Access, broken, located, media_file, missing, name_of, within_limit
from turnpack.values import MediaFile

if TYPE_CHECKING:
    import PIL.Image


def image_source(value: Any, access: Access) -> MediaFile:
    """A PIL image becomes the bytes of a PNG file."""
    value = located(value)
    return within_limit(_encoded(value), "image") if is_image(value) else media_file(value, "image", access)


def open_image(file: MediaFile) -> "PIL.Image.Image":
    """The decoded image: upright, in RGB, and on white where it is transparent."""
    pil = pillow()
    try:
        with pil.Image.open(file if isinstance(file, str) else io.BytesIO(file)) as image:
            if image.width * image.height <= MAX_IMAGE_PIXELS:
                return _as_seen(image)
    except pil.Image.DecompressionBombError:
        pass
    except FileNotFoundError:
        raise missing(name_of(file), "image") from None
    except (OSError, ValueError, SyntaxError) as error:
        unknown = isinstance(error, pil.UnidentifiedImageError)
        raise broken(file, "image", "it is in no known image format" if unknown else error) from None
    raise _too_many_pixels(name_of(file))


def pillow() -> Any:
    try:
        import PIL.Image
    except ImportError:
        raise ImportError("Images need Pillow. Install turnpack with its `images` extra.") from None
    return PIL


def _as_seen(image: "PIL.Image.Image") -> "PIL.Image.Image":
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        clear = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        if clear.getchannel("A").getextrema() != (255, 255):
            return Image.alpha_composite(Image.new("RGBA", clear.size, "white"), clear).convert("RGB")
        image = clear
    return image.convert("RGB")


def _encoded(image: Any) -> bytes:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise _too_many_pixels(f"of {image.width}x{image.height}")
    try:
        _as_seen(image).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise DataError(f"The image cannot be read: {error}. Replace it.", reason="broken image") from None
    return buffer.getvalue()


def _too_many_pixels(name: str) -> DataError:
    text = f"The image {name} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."
    return DataError(text, reason="huge image")
