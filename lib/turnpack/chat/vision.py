"""Images, through the model's own processor: their tokens when rendering, their pixels when batching."""

import bisect
import functools
import importlib.metadata
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from turnpack.chat.spans.lexer import StringFinder
from turnpack.chat.values import Rendered
from turnpack.errors import DataError, TemplateError
from turnpack.rows.media.images import open_image
from turnpack.values import Example, Image, Media, Picture, Pixels

_TEXT_KEYS = ("input_ids", "attention_mask", "text_replacement_offsets")


class Vision:
    """`processor` gives the processor when it is first needed, so that text-only workers never load it."""

    def __init__(self, processor: Callable[[], Any]) -> None:
        self.processor = processor

    def __reduce__(self) -> tuple[Any, ...]:
        return Vision, (self.processor,)

    def expand(self, rendered: Rendered, escaped: str, pictures: Sequence[Picture], added: StringFinder) -> Rendered:
        """Puts each image's tokens in the place of its placeholder."""
        sizes = tuple(open_image(picture).size for picture in pictures)
        fillings = self._fillings(sizes)
        holes = [found.span() for found in re.finditer(re.escape(str(self.processor().image_token)), escaped)]
        if len(holes) != len(pictures):
            raise TemplateError(
                f"The template writes {len(holes)} placeholder(s) for {len(pictures)} image(s). Keep images to "
                "the roles for which it writes them, or use the processor's own template.",
                reason="image dropped",
            )
        growth = [0, *itertools.accumulate(len(new) - (b - a) for new, (a, b) in zip(fillings, holes, strict=True))]
        ends = [stop for _, stop in holes]

        def moved(at: int) -> int:
            return at + growth[bisect.bisect_right(ends, at)]

        kept = [rendered.text[a:b] for a, b in zip([0, *ends], [*(start for start, _ in holes), None], strict=True)]
        images = []
        for picture, size, (start, _), filling in zip(pictures, sizes, holes, fillings, strict=True):
            tokens = list(added.pattern.finditer(filling))  # plain text at either end may merge with its neighbour
            first, last = (tokens[0].start(), tokens[-1].end()) if tokens else (0, len(filling))
            images.append(Image(picture, *size, moved(start) + first, moved(start) + last))
        return rendered._replace(
            text="".join(itertools.chain(*zip(kept, [*fillings, ""], strict=True))),
            turns=[turn._replace(start=moved(turn.start), stop=moved(turn.stop)) for turn in rendered.turns],
            parts=[part._replace(start=moved(part.start), stop=moved(part.stop)) for part in rendered.parts],
            literals=[(moved(start), moved(stop)) for start, stop in rendered.literals],
            attached=rendered.attached._replace(media=Media(tuple(images), self)),
        )

    def __call__(self, example: Example) -> Pixels:
        assert example.media is not None
        try:
            opened = [open_image(image.picture) for image in example.media.images]
            if [image.size for image in opened] != [(image.width, image.height) for image in example.media.images]:
                raise _changed(example)
            output = self._process(opened)
        except DataError as error:
            raise error.at(example.origin) from None
        ids = np.asarray(output["input_ids"][0], np.int32)
        arrays = {name: np.asarray(value) for name, value in output.items() if name not in _TEXT_KEYS}
        per_token = {name: arrays.pop(name)[0] for name in list(arrays) if arrays[name].shape == (1, len(ids))}
        spread = {name: np.zeros(len(example), np.int32) for name in per_token}
        at = 0
        for image in example.media.images:
            own = example.tokens[image.start : image.stop]
            at = next(
                (i for i in range(at, len(ids)) if ids[i] == own[0] and np.array_equal(ids[i : i + len(own)], own)), -1
            )
            if at < 0:
                raise _changed(example)
            for name, values in per_token.items():
                spread[name][image.start : image.stop] = values[at : at + len(own)]
            at += len(own)
        return Pixels(arrays, spread)

    @functools.cached_property
    def _fillings(self) -> Callable[[tuple[tuple[int, int], ...]], list[str]]:
        """What replaces each placeholder. That follows from the images' sizes, so it is worked out once."""

        @functools.lru_cache(4096)
        def fillings(sizes: tuple[tuple[int, int], ...]) -> list[str]:
            import PIL.Image

            offsets = self._process([PIL.Image.new("RGB", size) for size in sizes]).get("text_replacement_offsets")
            if not offsets or len(offsets[0]) != len(sizes):
                raise no_image_offsets(self.processor())
            return [entry["replacement"] for entry in offsets[0]]

        return fillings

    def _process(self, images: Sequence[Any]) -> Any:
        processor = self.processor()
        text = " and ".join([str(processor.image_token)] * len(images))
        try:
            return processor(
                text=[text], images=[images], add_special_tokens=False, return_text_replacement_offsets=True
            )
        except TemplateError:
            raise
        except ValueError as error:
            sizes = ", ".join(f"{image.width}x{image.height}" for image in images)
            why = f"The processor refuses the image(s) of {sizes} pixels: {error}. Resize or replace them."
            raise DataError(why, reason="broken image") from None


def no_image_offsets(processor: Any) -> TemplateError:
    text = (
        f"{type(processor).__name__} of transformers {importlib.metadata.version('transformers')} does not say what "
        "it puts in an image's place, so the answers cannot be found for certain. Images need transformers>=5.15, "
        "and a processor that supports return_text_replacement_offsets."
    )
    return TemplateError(text, reason="answers not found")


def _changed(example: Example) -> DataError:
    text = "An image or the processor has changed since this example was made. Prepare the data again."
    return DataError(text, reason="changed image", origin=example.origin)
