"""Audio, decoded and resampled with PyAV."""

import io
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnpack.errors import DataError
from turnpack.rows.coerce import is_list
from turnpack.rows.limits import wrong_type
from turnpack.rows.media.container import Track, open_track, pyav
from turnpack.rows.media.sources import Access, broken, media_file, within_limit
from turnpack.values import MediaFile

_NPY = b"\x93NUMPY"
_RATES = range(1000, 768_001)


def is_one_clip(cell: Any) -> bool:
    """Whether a list is the samples of one clip, or those and their rate, and not a list of clips."""
    return any(isinstance(item, Real) for item in cell[:2])


def audio_source(value: Any, access: Access, sampling_rate: Any = None) -> MediaFile:
    """Samples become the bytes of a WAV file.

    As in transformers, samples without a rate are at the processor's. They become the bytes of an `.npy` file.
    """
    if isinstance(value, Mapping) and value.get("array") is not None:
        value, sampling_rate = value["array"], value.get("sampling_rate") or sampling_rate
    elif isinstance(value, list | tuple) and len(value) == 2 and np.ndim(value[1]) == 0 < np.ndim(value[0]):
        value, sampling_rate = value
    if not (is_list(value) or hasattr(value, "__array__")):
        return media_file(value, "audio", access)
    samples, buffer = _mono(value), io.BytesIO()
    if sampling_rate is None:
        np.save(buffer, samples)
    elif isinstance(sampling_rate, Real) and float(sampling_rate).is_integer() and int(float(sampling_rate)) in _RATES:
        _write_wav(buffer, samples, int(float(sampling_rate)))
    else:
        raise wrong_type("The audio's `sampling_rate`", sampling_rate, "a whole number of hertz, such as 16000")
    return within_limit(buffer.getvalue(), "audio")


def read_audio(file: MediaFile, rate: int) -> Iterator[NDArray[np.float32]]:
    """The mean of its channels at this rate, piece by piece."""
    for samples in _pieces(file, rate):
        if not np.isfinite(samples).all():
            raise broken(file, "audio", "some of its samples are not finite")
        yield samples


def _pieces(file: MediaFile, rate: int) -> Iterator[NDArray[np.float32]]:
    if isinstance(file, bytes) and file.startswith(_NPY):
        try:
            samples = np.load(io.BytesIO(file))
        except (ValueError, EOFError, MemoryError) as error:
            raise broken(file, "audio", error) from None
        yield _mono(samples)
        return
    with open_track(file, "audio") as track:
        # FFmpeg's own mix to mono weighs the channels unequally, where transformers takes their mean.
        resampler = pyav("audio").AudioResampler("flt", rate=rate)
        for frame in _frames(track):
            for piece in resampler.resample(frame):
                yield piece.to_ndarray().reshape(piece.samples, -1).mean(axis=1)


def _frames(track: Track) -> Iterator[Any]:
    """Ends with `None`, which flushes a resampler."""
    seconds = 0.0
    for packet in track.packets():
        for frame in packet.decode():
            seconds += frame.samples / frame.sample_rate
            track.require_within_limit(seconds)  # whatever its header has said
            yield frame
    yield None


def _mono(value: Any) -> NDArray[np.float32]:
    """The shorter of two axes is that of the channels."""
    wanted = "samples: floats or int16, as [samples] or [channels, samples]"
    try:
        samples = np.asarray(value)
    except (ValueError, TypeError):
        raise wrong_type("The audio", value, wanted) from None
    if not samples.size:
        raise DataError("The audio has no samples. Replace it.", reason="broken audio")
    if samples.dtype == np.int16:
        samples = samples / -np.iinfo(np.int16).min
    if samples.ndim not in (1, 2) or not (samples.dtype.kind == "f" or np.isin(samples, (-1, 0, 1)).all()):
        raise wrong_type("The audio", value, wanted)
    samples = samples.astype(np.float32)
    return samples if samples.ndim == 1 else samples.mean(axis=int(np.argmin(samples.shape)))


def _write_wav(buffer: io.BytesIO, samples: NDArray[np.float32], rate: int) -> None:
    av = pyav("audio")
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), "flt", "mono")
    frame.sample_rate = rate
    # Without `bitexact`, the bytes would hold FFmpeg's version, and fingerprints would change with it.
    with av.open(buffer, "w", "wav", container_options={"fflags": "bitexact"}) as container:
        stream = container.add_stream("pcm_f32le", rate, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
