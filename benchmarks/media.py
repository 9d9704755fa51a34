"""What audio and video cost in `prepare` and in a batch, beside decoding them whole and calling the processor."""

import importlib.util
import tracemalloc
from pathlib import Path

import numpy as np
import transformers
from transformers.video_utils import load_video

import turnpack
from benchmarks.common import table, timed
from tests.support import clips

CLIPS = 300


def run(folder):
    _audio(Path(folder))
    if importlib.util.find_spec("torchvision"):
        _video(Path(folder))
    else:
        print("\nThe figures for video need torchvision.")


def _audio(folder):
    """Stereo WAV files at 44.1 kHz, from 1 to 15 seconds long."""
    paths = [folder / f"{number}.wav" for number in range(CLIPS)]
    for path, seconds in zip(paths, np.random.default_rng(0).uniform(1, 15, CLIPS), strict=True):
        path.write_bytes(clips.sound_file([clips.tone(seconds, 44100)] * 2, 44100, codec="pcm_s16le"))
    rows = []
    for family, options in ("qwen2_audio", {"feature_size": 128, "chunk_length": 30}), ("gemma3n", {}):
        chat = turnpack.ChatFormat(clips.audio_processor(family, **options))
        preparing, corpus = timed(_prepare, "audio", paths, chat, folder)
        batching, _ = timed(_batch_each, corpus)
        rows.append([family, f"{1000 * preparing / CLIPS:.0f} ms", f"{1000 * batching / CLIPS:.0f} ms"])
    table("Audio, for each clip", ["Processor", "`prepare`", "Decoding and the processor, in a batch"], rows)


def _video(folder):
    """H.264 at 320x240 and 25 frames a second, of which Qwen2.5-VL's processor takes 8."""
    processor, rows = clips.video_processor("qwen2_5_vl"), []
    chat = turnpack.ChatFormat(processor, video_sampling={"num_frames": 8})
    transformers.logging.set_verbosity_error()
    for seconds in 1, 10, 60, 600:  # the first warms up
        path = folder / f"{seconds}.mp4"
        path.write_bytes(clips.video_file(25 * seconds, 25, (320, 240), g="50", preset="ultrafast"))
        preparing, corpus = timed(_prepare, "video", [path], chat, folder)
        batching, _ = timed(_batch_each, corpus)
        loading, _ = timed(_load_with_transformers, processor, path)
        tracemalloc.start()
        _batch_each(corpus)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        times = (f"{1000 * value:.0f} ms" for value in (preparing, batching, loading))
        rows.append([f"{seconds} s", *times, f"{peak / 2**20:.1f} MiB"])
    header = ["Length", "`prepare`", "A batch", "transformers' PyAV loader and processor", "Peak of a batch's arrays"]
    table("Video", header, rows[1:])


def _prepare(kind, paths, chat, folder):
    return turnpack.prepare([clips.clip_row(kind, str(path)) for path in paths], chat, media_folder=folder)


def _batch_each(corpus):
    for example in corpus:
        turnpack.collate([[example]])


def _load_with_transformers(processor, path):
    frames, metadata = load_video(str(path), num_frames=8, backend="pyav")
    return processor(text=[processor.video_token], videos=[frames], video_metadata=[metadata])
