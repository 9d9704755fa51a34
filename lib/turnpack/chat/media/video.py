"""Video: its tokens follow from the frames that the processor chooses, their size and their times."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from turnpack.chat.media.refusals import cannot_serve
from turnpack.errors import DataError
from turnpack.rows.media.video import measure_file, measure_frames, read_video
from turnpack.values import MediaSource, VideoShape

_EITHER = ("fps", "num_frames")


class Videos:
    """The `Modality` of video. Frames are chosen once, and the processor then gets only those.

    Args:
        defaults: The options with which the processor calls itself for a chat.
        sampling: The user's `video_sampling`.
    """

    def __init__(self, processor: Any, defaults: Mapping[str, Any], sampling: Mapping[str, Any]) -> None:
        if (own := getattr(processor, "video_processor", None)) is None:
            raise cannot_serve(processor, "video", "it has no video processor, as happens without torchvision.")
        self._video_processor = own
        options = {name: getattr(own, name, None) for name in own.valid_kwargs.__annotations__}
        if unknown := sorted(sampling.keys() - options.keys()):
            raise TypeError(f"video_sampling has {unknown}, which {type(own).__name__} does not take. Leave them out.")
        given = {**getattr(processor, "videos_kwargs", {}), **defaults, **defaults.get("videos_kwargs", {})}
        # As in `apply_chat_template`, asking for a rate or a number turns sampling on.
        asked = {"do_sample_frames": True} if any(defaults.get(name) is not None for name in _EITHER) else {}
        options |= asked | {name: value for name, value in given.items() if name in options}
        if sampling:
            unset = dict.fromkeys(_EITHER) if sampling.keys() & _EITHER else {}
            options |= {"do_sample_frames": True, **unset, **sampling}
        self._options = options if options.pop("do_sample_frames", None) else None

    def measure(self, source: MediaSource, part: Mapping[str, Any]) -> VideoShape:
        if isinstance(source, tuple):
            return measure_frames(source, part.get("fps"))
        return measure_file(source, self._choose)

    def blank(self, shapes: Sequence[VideoShape]) -> dict[str, Any]:
        """On torch's `meta` device, the processor works out shapes and computes no pixel."""
        videos = [np.zeros((len(shape.frames), 3, shape.height, shape.width), np.uint8) for shape in shapes]
        return _arguments(videos, shapes, device="meta")

    def decoded(self, sources: Sequence[MediaSource], shapes: Sequence[VideoShape]) -> dict[str, Any]:
        return _arguments(list(map(read_video, sources, shapes)), shapes)

    def _choose(self, shape: VideoShape) -> Sequence[int]:
        if self._options is None:
            return range(shape.total)
        from transformers.video_utils import VideoMetadata

        found = f"a video of {shape.total:,} frames at {shape.fps:g} a second"
        try:
            chosen = self._video_processor.sample_frames(metadata=VideoMetadata(**_metadata(shape)), **self._options)
        except (ValueError, ArithmeticError) as error:
            text = f"The processor cannot choose among {found}: {error}. Change video_sampling=, or skip such rows."
            raise DataError(text, reason="no frames chosen") from None
        # A processor that steps in floats may end one past the last frame, where decoders give the last.
        if not (frames := np.minimum(np.asarray(chosen, int), shape.total - 1).tolist()):
            raise DataError(f"The processor chooses no frame of {found}. Replace it.", reason="no frames chosen")
        return frames


def _arguments(videos: list[Any], shapes: Sequence[VideoShape], **options: Any) -> dict[str, Any]:
    metadata = [_metadata(shape) | {"frames_indices": list(shape.frames)} for shape in shapes]
    options |= {"video_metadata": metadata, "do_sample_frames": False, "input_data_format": "channels_first"}
    return {"videos": [videos], "videos_kwargs": options}


def _metadata(shape: VideoShape) -> dict[str, Any]:
    """As the PyAV backend of transformers describes a file."""
    duration = shape.fps and round(shape.total / shape.fps, 9)  # or 3 seconds may come out as 2.99...
    sizes = {"total_num_frames": shape.total, "width": shape.width, "height": shape.height}
    return sizes | {"fps": shape.fps, "duration": duration}
