import io

import av
import datasets
import numpy as np
import PIL.Image
import pytest

from tests.formats.samples import A, U
from tests.support.clips import all_frames, frame_at, sound_file, tone, video_file
from turnpack import DataError, Normalize
from turnpack.formats.normalizer import renormalize
from turnpack.media import video
from turnpack.media.video import measure_file, measure_frames, read_video

FRAMES = np.stack([frame_at(index) for index in range(3)])
MP4 = video_file(60)


def asking(content, **columns):
    return {"messages": [U | {"content": content}, A], **columns}


def chosen(data, numbers=None):
    shape = measure_file(data, lambda whole: numbers or range(whole.total))
    return shape, read_video(data, shape).transpose(0, 2, 3, 1)


def remuxed(data, form="mp4", change=lambda stream, packet: None, **options):
    with av.open(io.BytesIO(data)) as old, av.open(buffer := io.BytesIO(), "w", form, options) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in (packet for packet in old.demux() if packet.size):
            change(stream, packet)
            packet.stream = stream
            new.mux(packet)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("form", "codec", "options"),
    [
        ("mp4", "libx264", {}),
        ("mp4", "libx264", {"x264-params": "open-gop=1:scenecut=0"}),
        ("mp4", "libx264", {"times": [index * index // 9 + index for index in range(50)]}),
        ("mp4", "libx265", {"x265-params": "log-level=none:pools=none"}),
        ("mp4", "mpeg4", {}),
        ("matroska", "libx264", {}),
        ("webm", "libvpx-vp9", {}),
        ("webm", "libvpx", {"auto-alt-ref": "1"}),
        ("avi", "libx264", {}),
        ("mpegts", "mpeg2video", {"fps": 25}),
    ],
)
def test_the_chosen_frames_are_those_of_decoding_all(form, codec, options):
    data = video_file(50, container=form, codec=codec, **options)
    every, random = all_frames(data), np.random.default_rng(0)
    choices = [[0], [49], [11, 12, 13], [5, 5, 23, 47], [40, 3], *([n] for n in range(20, 26)), list(range(50))]
    for numbers in *choices, sorted(random.choice(50, 7).tolist()):
        shape, frames = chosen(data, numbers)
        assert shape[:3] == (64, 48, len(every))
        np.testing.assert_array_equal(frames, every[numbers])


def test_frames_that_an_edit_cut_off_do_not_count():
    def earlier(stream, packet):
        packet.pts, packet.dts = packet.pts - 5 * packet.duration, packet.dts - 5 * packet.duration

    shape, frames = chosen(remuxed(MP4, change=earlier))
    assert shape.total == 55
    np.testing.assert_array_equal(frames, all_frames(MP4)[5:])


def test_few_frames_are_decoded_however_long_the_video_is(monkeypatch):
    seen, decoded = [], video._decoded
    monkeypatch.setattr(video, "_decoded", lambda *given: (seen.append(f.pts) or f for f in decoded(*given)))
    shape = measure_file(data := video_file(1200), lambda whole: [0, 600, 1199])
    assert len(seen) == 1
    read_video(data, shape)
    assert len(seen) <= 1 + 3 * 12


def test_a_phones_video_is_turned_upright():
    at = MP4.index(b"tkhd") + 44  # the track's matrix, here for a quarter turn clockwise
    matrix = np.array([0, 2**16, 0, -(2**16), 0, 0, 0, 0, 2**30], ">i4").tobytes()
    shape, frames = chosen(MP4[:at] + matrix + MP4[at + 36 :], [0, 30])
    assert shape[:2] == (48, 64)
    np.testing.assert_array_equal(frames, np.rot90(all_frames(MP4)[[0, 30]], -1, axes=(1, 2)))


def damaged():
    middle, mkv, avi = len(MP4) // 2, remuxed(MP4, "matroska"), video_file(60, container="avi", codec="mpeg4")
    streamed = remuxed(MP4, movflags="frag_keyframe")
    yield from (data[: len(data) * 2 // 3] for data in (MP4, mkv, avi, streamed))
    yield from (MP4[:middle] + filler * 900 + MP4[middle + 900 :] for filler in (b"\0", b"\xa7"))
    yield from (b"", b"<html>" * 99, sound_file(tone(1)))


@pytest.mark.parametrize("data", list(damaged()), ids=range(9))
def test_a_damaged_file_is_refused_when_it_is_measured(data):
    with pytest.raises(DataError) as caught:
        measure_file(data, lambda whole: [0])
    assert caught.value.reason == "broken video"


def test_a_video_past_the_limits_is_refused(monkeypatch):
    with pytest.raises(DataError, match="limit of 240 minutes"):
        chosen(video_file(3, fps=1, times=[0, 1, 15000], bf="0"))
    with pytest.raises(DataError, match=r"1,025 frames of 64x48.*video_sampling="):
        chosen(MP4, [0] * 1025)
    monkeypatch.setattr(video, "MAX_VIDEO_PIXELS", 64 * 48)
    with pytest.raises(DataError, match="3,072 pixels"):
        chosen(MP4, [0, 1])


@pytest.mark.parametrize("form", ["paths", "PIL", "arrays", "array", "channels first"])
def test_a_list_of_frames_is_one_video(tmp_path, form):
    images = list(map(PIL.Image.fromarray, FRAMES))
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
    frames = {"paths": ["0.png", "1.png", "2.png"], "PIL": images, "arrays": list(FRAMES), "array": FRAMES}.get(
        form, FRAMES.transpose(0, 3, 1, 2)
    )
    rows = (
        asking([{"type": "video", "video": frames}]),
        asking("<video>", videos=[frames]),
        asking("<video>", video=frames),
    )
    for made in map(Normalize(media_folder=tmp_path), rows):
        assert renormalize(made)[:2] == (made, [])
        files = tuple(made["messages"][0]["content"][0]["video"])
        np.testing.assert_array_equal(read_video(files, measure_frames(files, None)), FRAMES.transpose(0, 3, 1, 2))


def test_frames_are_guarded_and_checked(write, refusal):
    folder = write("data/a", b"").parent
    outside = asking("<video>", video=[str(write("b.png", b""))])
    assert refusal(outside, media_folder=folder).reason == "image outside the folder"
    assert refusal(asking([{"video": []}])).reason == "broken video"
    assert refusal(asking([{"video": FRAMES, "fps": 0}])).reason == "wrong type"
    assert refusal(asking([{"video": FRAMES / 255}])).reason == "wrong type"
    (part,) = Normalize()(asking([{"video": [FRAMES[0], FRAMES[1, :9]]}]))["messages"][0]["content"]
    with pytest.raises(DataError, match="64x48 and 64x9"):
        measure_frames(tuple(part["video"]), None)


def test_only_a_list_of_frames_takes_its_rate_from_the_row():
    made, notes, *_ = renormalize(asking([{"video": FRAMES, "fps": 2}, {"video": MP4, "fps": 2}]))
    assert [part.get("fps") for part in made["messages"][0]["content"]] == [2, None]
    assert ["unused part key 'fps'" in repr(note) for note in notes] == [True]


def test_the_video_feature_and_llavas_tag_are_read(read):
    columns = {"question": ["<image>\nQ"], "answer": ["A"], "video": [{"bytes": MP4, "path": None}]}
    (row,) = read(datasets.Dataset.from_dict(columns).cast_column("video", datasets.Video()))
    assert Normalize()(row)["messages"][0]["content"] == [
        {"type": "video", "video": MP4},
        {"type": "text", "text": "Q"},
    ]
