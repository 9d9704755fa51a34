"""Audio: its tokens follow from the number of its samples at the processor's rate."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnpack.chat.media.refusals import cannot_serve
from turnpack.errors import DataError
from turnpack.rows.media.audio import read_audio
from turnpack.rows.media.sources import name_of
from turnpack.values import AudioShape, MediaFile

_SHORTEST_SECONDS = 0.1  # Below that, some processors write no token at all.
_TAIL_SECONDS = 0.1  # more than the incomplete last frame that a spectrogram leaves out


class Audio:
    """The `Modality` of audio. Processors cut a long clip without a word, so this tries whether they would."""

    def __init__(self, processor: Any) -> None:
        extractor = getattr(processor, "audio_processor", None) or getattr(processor, "feature_extractor", None)
        if not getattr(extractor, "sampling_rate", None):
            raise cannot_serve(processor, "audio", "it has no feature extractor with a sampling rate.")
        self._processor, self._rate = processor, int(extractor.sampling_rate)  # type: ignore[union-attr]
        self._longest_whole, self._shortest_cut = 0, math.inf  # in samples, of those that were tried

    def measure(self, source: Any, part: Mapping[str, Any]) -> AudioShape:
        """Only decoding tells the exact length of most files, and whether they are whole."""
        samples = sum(map(len, read_audio(source, self._rate)))
        found = f"The audio {name_of(source)} lasts {samples / self._rate:.3f} seconds"
        if samples < _SHORTEST_SECONDS * self._rate:
            text = f"{found}, less than the limit of {_SHORTEST_SECONDS}. Replace it."
            raise DataError(text, reason="audio too short")
        if self._is_cut(samples):
            raise DataError(
                f"{found}, and {type(self._processor).__name__} would cut off its end. Split it into shorter clips, "
                "or leave such rows out with on_error='skip'.",
                reason="audio too long",
            )
        return AudioShape(samples, self._rate)

    def blank(self, shapes: Sequence[AudioShape]) -> dict[str, Any]:
        return self._arguments([np.zeros(shape.samples, np.float32) for shape in shapes])

    def decoded(self, sources: Sequence[MediaFile], shapes: Sequence[AudioShape]) -> dict[str, Any] | None:
        clips = [np.concatenate([np.zeros(0, np.float32), *read_audio(source, self._rate)]) for source in sources]
        return self._arguments(clips) if [(len(clip), self._rate) for clip in clips] == list(shapes) else None

    def _arguments(self, clips: list[NDArray[np.float32]], **options: Any) -> dict[str, Any]:
        return {"audio": clips, "audio_kwargs": {"sampling_rate": self._rate, **options}}

    def _is_cut(self, samples: int) -> bool:
        """What is shorter than a whole clip is whole too, so few lengths need a trial."""
        if self._longest_whole < samples < self._shortest_cut:
            if self._loses_end(samples):
                self._shortest_cut = samples
            else:
                self._longest_whole = samples
        return samples >= self._shortest_cut

    def _loses_end(self, samples: int) -> bool:
        """Whether noise gives the same arrays with a silent end, or other arrays without truncation."""
        noise = np.random.default_rng(0).random(samples, np.float32) - 0.5
        usual = self._arrays(noise)
        if not _are_equal(usual, self._arrays(noise)):
            why = "its arrays are random, so a batch would differ from run to run. Set its `dither` to 0."
            raise cannot_serve(self._processor, "audio", why)
        muted = noise.copy()
        muted[-round(_TAIL_SECONDS * self._rate) :] = 0
        return _are_equal(usual, self._arrays(muted)) or not _are_equal(usual, self._arrays(noise, truncation=False))

    def _arrays(self, clip: NDArray[np.float32], **options: Any) -> list[NDArray[Any]]:
        output = self._processor(text=[str(self._processor.audio_token)], **self._arguments([clip], **options))
        return [np.asarray(output[name]) for name in sorted(output)]


def _are_equal(some: Sequence[NDArray[Any]], others: Sequence[NDArray[Any]]) -> bool:
    return len(some) == len(others) and all(map(np.array_equal, some, others))
