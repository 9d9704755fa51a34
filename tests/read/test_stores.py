"""Rows from servers on loopback that fail: all of them or an error, and never a URL's secrets."""

import base64
import gzip
import http.client
import http.server
import logging
import os
import re
import threading
import traceback
import uuid

import datasets
import fsspec
import pytest

from tests.formats.samples import QA, jsonl
from tests.read.test_files import KINDS, archived
from tests.support.tokenizers import stock
from turnpack import DataError, Decontaminate, prepare, source

CHAT = stock("smollm2")
SECRET = "s3cr3t"
pytestmark = pytest.mark.usefixtures("no_pauses")


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, or relays to `server.behind`. `server.fault` gives a request's status, or `"cut"`."""

    def answer(self):
        fault = self.server.fault(self)
        status, headers, body = (fault, {}, b"") if isinstance(fault, int) else self.response()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_GET = do_HEAD = answer

    def response(self):
        if self.server.behind:
            connection = http.client.HTTPConnection(self.server.behind)
            connection.request(self.command, self.path, headers=dict(self.headers))
            reply = connection.getresponse()
            return reply.status, dict(reply.headers), reply.read()
        if (data := self.server.files.get(self.path.partition("?")[0])) is None:
            return 404, {}, b""
        if self.server.has_ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            return 206, {}, data[int(wanted[1]) : int(wanted[2]) + 1]
        return 200, {}, data

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.files, made.behind, made.has_ranges, made.fault = {}, None, True, lambda request: None
        made.url = f"http://127.0.0.1:{made.server_port}"
        made.handle_error = lambda *_: None  # a client that hangs up
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()


@pytest.fixture
def bucket(s3, server, monkeypatch):
    """A folder on S3 that is reached through `server`, and a function that writes to it unseen by that client."""
    url, direct = f"{s3}/{uuid.uuid4().hex}", os.environ["AWS_ENDPOINT_URL"]
    writer = fsspec.filesystem("s3", endpoint_url=direct)
    server.behind = direct.removeprefix("http://")
    options = {"endpoint_url": server.url, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setattr(type(writer), "retries", 1)
    return url, lambda name, data: writer.pipe_file(f"{url}/{name}", data)


def failing(fault, times, when):
    left = [fault] * times
    return lambda request: left.pop() if left and when(request) else None


def is_read(request):
    return request.command == "GET" and "list-type" not in request.path


def test_a_listing_that_fails_is_tried_again_and_then_is_an_error(server, bucket):
    url, put = bucket
    for part in "ab":
        put(f"{part}/rows.jsonl", KINDS["jsonl"])
    server.fault = failing(503, 3, lambda request: re.search("prefix=[^&]*(/|%2F)b", request.path))
    assert list(source(url)) == QA * 2
    server.fault = failing(503, 99, lambda request: re.search("prefix=[^&]*(/|%2F)b", request.path))
    with pytest.raises(OSError, match=f"Could not list {url}/b.*tried 8 times"):
        source(f"{url}/*/*.jsonl")


def test_each_call_lists_anew_and_leaves_held_out_files_out(bucket):
    url, put = bucket
    put("train-0.jsonl", KINDS["jsonl"])
    assert len(source(f"{url}/*.jsonl")) == len(QA)
    put("train-1.jsonl", KINDS["jsonl"])
    put("test-0.jsonl", KINDS["jsonl"])
    assert len(source(url)) == 2 * len(QA)


FILES = {
    "a.jsonl": KINDS["jsonl"],
    "a.csv.gz": gzip.compress(KINDS["csv"]),
    "a.parquet": KINDS["parquet"],
    "a.xlsx": KINDS["xlsx"],
    "a.zip": archived({"a.json": KINDS["json"]}),
}


@pytest.mark.parametrize(
    ("service", "name", "fault"),
    [("s3", "a.jsonl", "cut"), ("http", "a.jsonl", 503), *(("http", name, "cut") for name in FILES)],
)
def test_a_read_that_fails_is_tried_again_and_then_is_an_error_that_is_not_skipped(
    request, server, service, fault, name
):
    url, put = request.getfixturevalue("bucket") if service == "s3" else (server.url, None)
    put(name, FILES[name]) if put else server.files.update({f"/{name}": FILES[name]})
    server.fault = failing(fault, 3, is_read)
    assert list(source(f"{url}/{name}")) == QA
    server.fault = failing(fault, 99, is_read)
    with pytest.raises(OSError, match=f"Could not read {url}/{name}.*tried 8 times"):
        prepare(f"{url}/{name}", CHAT, on_error="skip")


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_long_file_goes_on_where_its_stream_broke(read, server, has_ranges):
    rows = [{"text": f"{number} {'x' * 10_000}"} for number in range(1200)]
    server.files["/a.jsonl"], server.has_ranges, requests = jsonl(rows).encode(), has_ranges, []
    server.fault = lambda request: (is_read(request) and (requests.append(1) or len(requests) % 2) and "cut") or None
    assert read(f"{server.url}/a.jsonl") == rows


def test_a_file_that_is_replaced_while_it_is_read_is_an_error(server):
    server.files["/a.jsonl"] = KINDS["jsonl"]
    server.fault = failing(503, 1, lambda one: is_read(one) and not server.files.update({"/a.jsonl": b"{}"}))
    with pytest.raises(OSError, match="has changed"):
        source(f"{server.url}/a.jsonl")


@pytest.mark.parametrize(("status", "error"), [(503, OSError), (403, OSError), (404, DataError)])
def test_only_a_missing_file_is_called_missing(server, status, error):
    server.fault = lambda request: status
    with pytest.raises(error, match="no data file" if status == 404 else str(status)):
        source(f"{server.url}/a.jsonl")


def test_a_glob_follows_the_links_of_a_web_page(server):
    server.files |= {"/data": b'<a href="a.jsonl"></a><a href="../"></a><a href="?C=N"></a><a href="b.jsonl"></a>'}
    server.files |= dict.fromkeys(["/data/a.jsonl", "/data/b.jsonl"], KINDS["jsonl"])
    assert list(source(f"{server.url}/data/*.jsonl")) == QA * 2


def test_a_folder_is_not_reused_once_the_file_on_the_web_has_changed(server, tmp_path):
    for count in 2, 3:
        server.files["/a.jsonl"] = jsonl(QA[:count]).encode()
        assert len(prepare(f"{server.url}/a.jsonl", CHAT, out=tmp_path)) == count


def test_a_hub_that_fails_is_named(server, monkeypatch, tmp_path):
    server.fault = lambda request: 503
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    for settings in "datasets.config", "huggingface_hub.constants":
        monkeypatch.setattr(f"{settings}.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's own pauses
    with pytest.raises(OSError, match=r"(?s)someone/chats.*Hugging Face Hub.*tried 8 times"):
        source("someone/chats")


@pytest.mark.parametrize(
    "url",
    [
        f"http://me:{SECRET}@HOST/a.jsonl",
        f"http://HOST/a.jsonl?expires=9&signature={SECRET}",
        f"http://HOST/a.zip?signature={SECRET}",
        f"zip://a.jsonl::http://me:{SECRET}@HOST/a.zip",
        f"simplecache::http://HOST/a.jsonl?signature={SECRET}",
    ],
)
def test_the_secrets_of_a_url_reach_its_server_and_nothing_else(server, tmp_path, caplog, url):
    caplog.set_level(logging.DEBUG)
    url, rows = url.replace("HOST", server.url.removeprefix("http://")), KINDS["jsonl"] + b"\n{broken\n"
    server.files |= {"/a.jsonl": rows, "/a.zip": archived({"a.jsonl": rows})}
    login = f"Basic {base64.b64encode(f'me:{SECRET}'.encode()).decode()}"
    server.fault = lambda one: None if SECRET in one.path or one.headers["Authorization"] == login else 401
    corpus, lazy = prepare(url, CHAT, out=tmp_path, on_error="skip"), source(url, on_error="skip")
    assert len(corpus) == len(QA)
    shown = [corpus, corpus.report, corpus[0].origin, lazy, lazy[0].origin]
    shown += [path.read_bytes() for path in tmp_path.iterdir() if path.is_file()]

    def fail(call):
        with pytest.raises((DataError, OSError, ValueError)) as caught:
            call()
        error = caught.value
        shown.extend(traceback.format_exception(error))
        while error:
            shown.append(error)
            error = error.__cause__ or error.__context__

    fail(lambda: prepare(url, CHAT))
    fail(lambda: source(url, split="test"))
    fail(lambda: source(url, config="main"))
    fail(lambda: Decontaminate(url))
    for status in 403, 404, 503:
        server.fault = lambda request, status=status: status
        fail(lambda: source(url.replace("/a.", "/b.")))
    assert SECRET not in repr(shown) + caplog.text
