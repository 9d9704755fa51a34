import base64
import functools
import http.server
import io
import struct
import threading
import zlib

import datasets
import numpy as np
import PIL.Image
import pytest

from tests.formats.samples import A, U, call, calling, jsonl, result, sharegpt, text
from tests.support.images import drawing, processor
from turnpack import ChatFormat, DataError, Normalize, encode, source
from turnpack.formats.normalizer import Normalizer, renormalize
from turnpack.media import image as decoding
from turnpack.media import sources
from turnpack.media.image import open_image

RED, BLUE = (255, 0, 0), (0, 0, 255)
HOLE, TEXT = {"type": "image"}, {"type": "text", "text": "Q"}


def drawn(colour):
    return PIL.Image.new("RGB", (4, 2), colour)


def png(colour):
    drawn(colour).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def asking(content, **columns):
    return {"messages": [U | {"content": content}, A], **columns}


def seen(conversation):
    """The first message, with each image as its colour."""
    parts = conversation["messages"][0]["content"]
    return [part["text"] if "text" in part else open_image(part["image"]).getpixel((0, 0)) for part in parts]


@pytest.fixture
def folder(write):
    write("data/blue.png", png(BLUE))
    return write("data/[1] red.png", png(RED)).parent


@pytest.fixture
def server(folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.headers["Authorization"])

        def do_GET(self):
            return self.send_error(503) if "busy" in self.path else super().do_GET()

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}", requests
        running.shutdown()


DATA_URL = "data:image/png;base64," + base64.b64encode(png(RED)).decode()


@pytest.mark.parametrize(
    "picture",
    ["[1] red.png", png(RED), drawn(RED), {"bytes": png(RED), "path": "x.png"}, {"url": DATA_URL}],
    ids=["path", "bytes", "PIL", "feature", "data URL"],
)
def test_an_image_may_stand_in_a_part_or_in_a_column(folder, picture):
    rows = [
        asking([{"type": "image", "image": picture}, TEXT]),
        asking([{"type": "image_url", "image_url": picture}, TEXT]),
        asking([HOLE, TEXT], images=[picture]),
        {"conversations": sharegpt(("human", "<image>\nQ"), ("gpt", "A")), "image": picture},
    ]
    for made in map(Normalize(media_folder=folder), rows):
        assert (seen(made), list(made)) == ([RED, "Q"], ["messages"])
        assert renormalize(made).conversation == made


def test_several_images_follow_their_tags_or_their_indices():
    pictures = [png(RED), png(BLUE)]
    assert seen(Normalize()(asking("Q\n<image> or <image>", images=pictures))) == ["Q", RED, " or ", BLUE]
    assert seen(Normalize()(asking([HOLE | {"index": 1}, HOLE | {"index": 0}], images=pictures))) == [BLUE, RED]


def test_paths_start_at_the_data_file_also_through_a_chain(folder, write, read):
    rows = source(write("data/rows.jsonl", jsonl([asking("<image>Q", images='["blue.png"]')])))
    assert seen(rows.map(Normalize())[0]) == seen(Normalizer().read_one(read(rows)[0]).conversation) == [BLUE, "Q"]


def test_the_image_feature_is_read_undecoded_beside_text_only_rows(read):
    parts = [HOLE | {"text": None}, TEXT]
    answer = A | {"content": [{"type": "text", "text": "A"}]}
    columns = {"messages": [[U | {"content": said}, answer] for said in (parts, [TEXT])], "images": [[drawn(RED)], []]}
    data = datasets.Dataset.from_dict(columns).cast_column("images", datasets.List(datasets.Image()))
    for holder in data, data.to_iterable_dataset():
        pictured, plain = map(Normalize(), read(holder))
        assert (seen(pictured), plain) == ([RED, "Q"], {"messages": [U, A]})


def test_a_tag_in_a_row_without_images_is_text():
    assert Normalize()(row := asking("What does <image> mean?")) == row


@pytest.mark.parametrize(
    "row",
    [asking("Q", image=b"x"), asking("<image><image>", image=b"x"), asking([HOLE]), asking("<image>", image=None)],
)
def test_a_count_that_differs_from_the_placeholders_is_refused(refusal, row):
    assert refusal(row).reason == "image count"


def test_a_path_leaves_the_media_folder_only_if_allowed(folder, write, refusal):
    outside = write("data2/red.png", png(RED))
    (folder / "link.png").symlink_to(outside)
    for path in "../data2/red.png", str(outside), outside.as_uri(), "link.png":
        row = asking("<image>", image=path)
        assert refusal(row, media_folder=folder).reason == "image outside the folder"
        assert seen(Normalize(media_folder=folder, allow_any_path=True)(row)) == [RED]


@pytest.mark.parametrize("name", ["gone.png", ".", "a\0b", "x" * 5000])
def test_a_missing_image_is_refused_with_its_message(folder, refusal, name):
    error = refusal(asking("<image>", image=name), media_folder=folder)
    assert (error.reason, error.index) == ("missing image", 0)


def test_a_url_is_fetched_only_if_allowed(server, refusal):
    address, requests = server
    row = asking("<image>", image=f"{address}/blue.png")
    assert (refusal(row).reason, requests) == ("image URL", [])
    assert seen(Normalize(allow_urls=True)(row)) == [BLUE]
    assert refusal(asking("<image>", image=f"{address}/gone.png"), allow_urls=True).reason == "missing image"
    assert refusal(asking("<image>", image=f"{address}/a b.png"), allow_urls=True).reason == "missing image"


def test_a_server_that_fails_is_asked_again_and_no_row_is_skipped_for_it(server, no_pauses):
    address, requests = server
    with pytest.raises(OSError, match=r"503.*tried 8 times"):
        Normalize(allow_urls=True, on_error="skip")(asking("<image>", image=f"{address}/busy.png"))
    assert len(requests) == 8


def test_the_secrets_of_a_url_reach_its_server_and_no_error(server, refusal):
    address, requests = server[0].replace("://", "://me:secret@"), server[1]
    assert seen(Normalize(allow_urls=True)(asking("<image>", image=f"{address}/blue.png"))) == [BLUE]
    assert requests == [f"Basic {base64.b64encode(b'me:secret').decode()}"]
    for url in f"{address}/gone.png?key=secret", f"{address}/a b.png", "s3://me:secret@bucket/a.png":
        for allow_urls in False, True:
            assert "secret" not in str(refusal(asking("<image>", image=url), allow_urls=allow_urls))


@pytest.mark.parametrize("data", [b"", b"<html>", png(RED)[:45]])
def test_a_broken_image_is_refused_when_it_is_opened(data):
    with pytest.raises(DataError) as caught:
        open_image(data)
    assert caught.value.reason == "broken image"


def test_a_huge_image_is_refused(server, monkeypatch, refusal):
    monkeypatch.setattr(decoding, "MAX_IMAGE_PIXELS", 7)
    with pytest.raises(DataError, match="limit of 7 pixels"):
        open_image(png(RED))
    assert refusal(asking("<image>", image=drawn(RED))).reason == "huge image"
    monkeypatch.setattr(sources, "MAX_ROW_BYTES", 10)
    for picture in png(RED), DATA_URL, f"{server[0]}/blue.png":
        assert refusal(asking("<image>", image=picture), allow_urls=True).reason == "huge image"


def saved(image, form="PNG", **options):
    image.save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def pixels(picture):
    (part,) = Normalize()(asking("<image>", image=picture))["messages"][0]["content"]
    return np.asarray(open_image(part["image"]))


@pytest.mark.parametrize("size", [(1, 60_000_000), (60_000, 1), (1, 1001)])
def test_a_thin_strip_is_refused_from_its_header(size):
    data = png(RED)
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    strip = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with pytest.raises(DataError, match=f"is {size[0]:,} x {size[1]:,} pixels.*on_error='skip'"):
        encode(asking("<image>", image=strip), ChatFormat(processor("llava")))
    assert open_image(saved(PIL.Image.new("L", (1, 1000)))).size == (1, 1000)


GREYS = np.array([[0, 1, 128], [200, 254, 255]])


@pytest.mark.parametrize(
    ("dtype", "white", "forms"),
    [
        ("<u2", 65535, ["PNG", "TIFF", "JPEG2000"]),
        (">u2", 65535, ["TIFF"]),
        ("<i4", 65535, ["TIFF", "PPM"]),
        ("<i4", 255, ["TIFF"]),
        ("<f4", 1, ["TIFF"]),
        ("<f4", 255, ["TIFF"]),
    ],
)
def test_greys_of_more_than_eight_bits_stay_the_same_greys(dtype, white, forms):
    image = PIL.Image.fromarray((GREYS * white / 255).astype(dtype))
    for picture in image, *(saved(image, form) for form in forms):
        np.testing.assert_array_equal(pixels(picture), np.stack([GREYS] * 3, axis=-1))


def test_a_dark_png_of_sixteen_bits_stays_dark_and_its_transparent_grey_is_white():
    image = PIL.Image.fromarray(np.array([[200, 100]], np.uint16))
    assert pixels(saved(image, transparency=100))[0, :, 0].tolist() == [1, 255]


@pytest.mark.parametrize("values", [np.int32([[-1000, 3000]]), np.int32([[0, 10**6]]), np.float32([[0, np.nan]])])
def test_values_that_are_no_brightness_are_refused(values):
    image = PIL.Image.fromarray(values)
    for picture in image, saved(image, "TIFF"):
        with pytest.raises(DataError, match="its values run from"):
            pixels(picture)


@pytest.mark.parametrize("mode", ["P", "PA", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV"])
def test_other_modes_keep_their_colour(mode):
    np.testing.assert_allclose(pixels(drawn(BLUE).convert(mode))[0, 0], BLUE, atol=2)


@pytest.mark.parametrize(("form", "dtype"), [("PNG", "u1"), ("PNG", "u2"), ("TIFF", "u1"), ("WEBP", "u1")])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright_once(orientation, form, dtype):
    (exif := PIL.Image.Exif())[0x0112] = orientation
    stored = PIL.Image.fromarray((GREYS * (np.iinfo(dtype).max // 255)).astype(dtype))
    data = saved(stored, form, exif=exif, lossless=True)
    rows, columns = [(1, 1), (1, -1), (-1, -1), (-1, 1)][(orientation - 1) % 4]
    upright = (GREYS.T if orientation > 4 else GREYS)[::rows, ::columns]
    for picture in data, PIL.Image.open(io.BytesIO(data)):
        np.testing.assert_array_equal(pixels(picture)[..., 0], upright)


@pytest.mark.parametrize(
    "part",
    [{"type": "image_url", "value": "blue.png"}, {"type": "image", "content": "blue.png"}, {"image": "blue.png"}],
)
def test_other_tools_image_parts_are_read(folder, part):
    assert seen(Normalize(media_folder=folder)(asking([part, TEXT]))) == [BLUE, "Q"]


def test_a_tag_in_a_result_takes_an_image_that_the_users_leave():
    calls = calling({"id": "a"} | call("look"), {"id": "b"} | call("look"))
    results = [result({"screen": "<image>"}, tool_call_id="b"), result("<image>", tool_call_id="a")]
    row = {"messages": [U | {"content": "<image>"}, calls, *results], "images": [b"0", b"1", b"2"]}
    first, second = (message["content"] for message in Normalize()(row)["messages"][2:])
    assert first == [HOLE | {"image": b"2"}]
    assert second == [text('{"screen": "'), HOLE | {"image": b"1"}, text('"}')]
    assert Normalize()(row | {"images": [b"0"]})["messages"][2]["content"] == "<image>"


@pytest.mark.parametrize(
    ("mode", "ground", "bar", "options"),
    [
        ("RGBA", (0, 0, 0, 0), (0, 0, 0, 255), {}),
        ("LA", (0, 0), (0, 255), {}),
        ("L", 1, 0, {"transparency": 1}),
        ("RGB", (0, 0, 1), (0, 0, 0), {"transparency": (0, 0, 1)}),
        ("P", 1, 0, {"transparency": 1}),
        ("P", 1, 0, {"transparency": 1, "format": "GIF", "optimize": False}),
    ],
)
def test_what_is_transparent_is_white(mode, ground, bar, options):
    image = PIL.Image.new(mode, (2, 1), ground)
    if mode == "P":
        image.putpalette([0, 0, 0, 0, 0, 9])
    image.putpixel((0, 0), bar)
    image.save(buffer := io.BytesIO(), **{"format": "PNG"} | options)
    for picture in buffer.getvalue(), PIL.Image.open(buffer):
        (part,) = Normalize()(asking("<image>", image=picture))["messages"][0]["content"]
        assert open_image(part["image"]).tobytes() == bytes([0, 0, 0, 255, 255, 255])


def test_an_image_in_a_result_reaches_the_model_untrained():
    shown = {"role": "tool_response", "content": '{"screen": "<image>"}'}
    row = {"messages": [U, A | {"content": "<tool_call>"}, shown, A], "images": [drawing()]}
    example = encode(row, ChatFormat(processor("qwen2_vl")))
    (image,) = example.media.items
    assert example.turn_ends[0] < image.start < image.stop < example.turn_ends[1]
    assert not example.weights[image.start : image.stop].any()


def test_half_transparent_black_is_grey():
    for mode in "RGBA", "RGBa", "La":
        image = PIL.Image.new("LA", (1, 1), (0, 127)).convert("La" if mode == "La" else "RGBA").convert(mode)
        assert seen(Normalize()(asking("<image>", image=image))) == [(128, 128, 128)]
