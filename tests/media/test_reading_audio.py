import base64
import io
import json
import wave

import datasets
import numpy as np
import pytest

from tests.formats.samples import A, U, sharegpt
from tests.support.clips import sound_file, tone, video_file
from turnpack import DataError, Normalize
from turnpack.formats.normalizer import renormalize
from turnpack.media import container
from turnpack.media.audio import read_audio

TONE = tone(0.5)
WAV = sound_file(TONE)
BASE64 = base64.b64encode(WAV).decode()
TEXT = {"type": "text", "text": "Q"}


def asking(content, **columns):
    return {"messages": [U | {"content": content}, A], **columns}


def samples(file, rate=16000):
    return np.concatenate([*read_audio(file, rate)])


def heard(conversation):
    (clip,) = (part["audio"] for part in conversation["messages"][0]["content"] if "audio" in part)
    return samples(clip)


def fault(file):
    with pytest.raises(DataError) as caught:
        list(read_audio(file, 16000))
    return caught.value.reason


@pytest.mark.parametrize(
    "clip",
    [
        "a.wav",
        WAV,
        {"bytes": WAV, "path": "gone.wav"},
        {"url": f"data:audio/wav;base64,{BASE64}"},
        {"array": TONE, "sampling_rate": 16000, "path": "gone.wav"},
        {"array": TONE.tolist(), "sampling_rate": 16000.0},
        (np.stack([TONE, TONE]), 16000),
        TONE,
        TONE.tolist(),
    ],
    ids=["path", "bytes", "feature", "data URL", "decoded feature", "JSON", "pair", "array", "list"],
)
def test_a_clip_may_stand_in_a_part_or_in_a_column(write, clip):
    rows = [
        asking([{"type": "audio", "audio": clip}, TEXT]),
        asking([{"type": "audio_url", "audio_url": clip}, TEXT]),
        asking([{"type": "audio"}, TEXT], audios=[clip]),
        {"conversations": sharegpt(("human", "<audio>\nQ"), ("gpt", "A")), "audio": clip},
    ]
    for made in map(Normalize(media_folder=write("a.wav", WAV).parent), rows):
        np.testing.assert_array_equal(heard(made), TONE)
        assert (list(made), made["messages"][0]["content"][1]) == (["messages"], TEXT)
        assert renormalize(made)[:2] == (made, [])


@pytest.mark.parametrize(
    "part",
    [
        {"type": "input_audio", "input_audio": {"data": BASE64, "format": "wav"}},
        {"inlineData": {"mimeType": "audio/wav", "data": BASE64}},
        {"audio": {"format": "wav", "source": {"bytes": WAV}}},
    ],
    ids=["OpenAI", "Gemini", "Bedrock"],
)
def test_the_providers_parts_are_read(part):
    made, notes, *_ = renormalize(asking([part, TEXT]))
    assert (made["messages"][0]["content"], notes) == ([{"type": "audio", "audio": WAV}, TEXT], [])


def test_the_audio_feature_is_read_undecoded_beside_text_only_rows(read):
    columns = {"question": ["<audio>Q", "Q"], "answer": ["A", "A"], "audio": [{"bytes": WAV, "path": None}, None]}
    data = datasets.Dataset.from_dict(columns).cast_column("audio", datasets.Audio())
    spoken, plain = map(Normalize(), read(data))
    np.testing.assert_array_equal(heard(spoken), TONE)
    assert plain == {"messages": [U, A]}


def test_tags_of_several_kinds_keep_their_order():
    row = asking(
        "<audio>a<image>b<video><audio>", audios=json.dumps([{"url": "data:,YQ=="}] * 2), image=b"i", video=b"v"
    )
    parts = Normalize()(row)["messages"][0]["content"]
    assert [part[part["type"]] for part in parts] == [b"a", "a", b"i", "b", b"v", b"a"]
    assert Normalize()(asking("Is <audio> HTML?")) == asking("Is <audio> HTML?")


@pytest.mark.parametrize("kind", ["audio", "video"])
def test_clips_have_the_guards_of_images(write, refusal, kind):
    folder, outside = write("data/a", b"").parent, write("elsewhere/b", b"")
    for clip, reason in [
        (str(outside), f"{kind} outside the folder"),
        ("../elsewhere/b", f"{kind} outside the folder"),
        ("gone", f"missing {kind}"),
        ("http://127.0.0.1/a", f"{kind} URL"),
        ("s3://bucket/a", f"{kind} URL"),
        (bytes(2**25 + 1), f"huge {kind}"),
        (["a", "a"], f"{kind} count"),
    ]:
        assert refusal(asking(f"<{kind}>", **{f"{kind}s": clip}), media_folder=folder).reason == reason


def test_a_playlist_is_not_followed(write):
    write("a.wav", WAV)
    for name, text in {
        "list.ffconcat": "ffconcat version 1.0\nfile a.wav\n",
        "list.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.wav\n#EXT-X-ENDLIST\n",
    }.items():
        assert fault(str(write(name, text))) == "broken audio"


@pytest.mark.parametrize("channels", [1, 2, 6, 8])
@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100, 48000])
def test_any_rate_and_channels_give_the_mean_at_the_wanted_rate(rate, channels):
    gains = np.arange(1, channels + 1) / channels
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes((tone(1, rate)[:, None] * gains * 2**15).round().astype("<i2").tobytes())
    found = samples(buffer.getvalue())
    assert len(found) == 16000
    np.testing.assert_allclose(found[50:-50], tone(1)[50:-50] * gains.mean(), atol=3e-4)


@pytest.mark.parametrize(
    "key", ["sampling_rate", "sample_rate", "sampleRateHertz", "Sample Rate", "audio_sr", "rate", "fs", "framerate"]
)
@pytest.mark.parametrize("rate", [48000, 48000.0, "48000", np.int32(48000)])
def test_samples_take_their_rate_from_beside_them_the_part_or_the_row(key, rate):
    high = (tone(0.5, 48000) * 2**15).astype(np.int16)
    rows = [
        asking([{"audio": {"array": high, key: rate}}]),
        asking([{"audio": high, key: rate}], sampling_rate=8000),
        asking("<audio>", audio={"array": high, key: rate}, sampling_rate=8000),
        asking("<audio>", audio=high, **{key: rate}),
        asking([{"audio": (high, rate)}]),
        asking([{"audio": (rate, high)}]),
    ]
    for row in rows:
        np.testing.assert_allclose(heard(Normalize()(row))[50:-50], TONE[50:-50], atol=3e-4)


@pytest.mark.parametrize(
    ("beside", "words"),
    [
        ({"sampling_rate": 1}, "is 1. Give its `sampling_rate` in hertz, as a whole number from 1,000 to 768,000"),
        ({"sampling_rate": 0}, "is 0."),
        ({"sr": 44.1}, "`sr` is 44.1."),
        ({"sampling_rate": 10**400}, "from 1,000"),
        ({"sampling_rate": "16k"}, "is '16k'."),
        ({"sr": 8000, "sample_rate": 48000}, "different rates under 'sr', 'sample_rate'"),
        ({"abtastrate": 44100}, "'abtastrate' is 44100"),
    ],
)
def test_a_rate_that_is_in_doubt_is_refused_with_its_value(refusal, beside, words):
    assert words in str(refusal(asking("<audio>", audio={"array": TONE, **beside})))


def test_a_file_keeps_its_own_rate():
    np.testing.assert_array_equal(heard(Normalize()(asking("<audio>", audio=WAV, sample_rate=48))), TONE)


@pytest.mark.parametrize("clip", [[100, 2000], np.zeros((2, 2, 2)), [0.5, "a"], 7])
def test_samples_that_could_be_misread_are_refused(refusal, clip):
    assert refusal(asking([{"type": "audio", "audio": clip}])).reason == "wrong type"


FORMATS = [("wav", "pcm_s16le"), ("aiff", "pcm_s16be"), ("flac", "flac"), ("mp3", "libmp3lame"), ("ipod", "aac")]


@pytest.mark.parametrize(("form", "codec"), [*FORMATS, ("webm", "libopus")])
def test_a_whole_file_is_read_and_a_cut_one_refused(form, codec):
    data = sound_file(tone(3), container=form, codec=codec)
    assert len(samples(data)) == pytest.approx(48000, abs=1024)
    assert fault(data[: len(data) * 2 // 3]) == "broken audio"


def test_a_wav_that_was_written_to_a_pipe_is_whole():
    at = WAV.index(b"data") + 4
    piped = WAV[:4] + b"\xff" * 4 + WAV[8:at] + b"\xff" * 4 + WAV[at + 4 :]
    np.testing.assert_array_equal(samples(piped), TONE)


@pytest.mark.parametrize(
    "data", [b"", b"<html>" * 99, video_file(2), sound_file(TONE * np.nan), b"\x93NUMPY"], ids=range(5)
)
def test_what_is_no_sound_is_refused(data):
    assert fault(data) == "broken audio"


def test_a_clip_past_the_limits_is_refused_from_its_header(monkeypatch):
    monkeypatch.setattr(container.Track, "packets", None)
    assert fault(sound_file(np.zeros(1801 * 1000), 1000)) == "huge audio"
    monkeypatch.setattr(container, "MAX_CLIP_BYTES", 100)
    assert fault(WAV) == "huge audio"
