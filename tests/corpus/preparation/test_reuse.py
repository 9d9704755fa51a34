"""A folder is reused only while it is current, and no failure harms the corpus that it holds."""

import errno
import itertools
import json
import os
import types
from pathlib import Path

import numpy as np
import pytest

from tests.support.images import drawing, processor
from tests.support.masks import exchanges, trained
from tests.support.tokenizers import stock
from turnpack import ChatFormat, Corpus, DataError, batches, prepare
from turnpack.corpus.preparation import reuse
from turnpack.stores import file_signatures

CHAT = stock("smollm2")
ROWS = [exchanges(f"q{number}", "a", id=number) for number in range(2100)]  # two shards
PICTURED = {"image": "a.bmp", "question": "<image>What?", "answer": "Plum."}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def stopped_clock(monkeypatch):
    """Every file keeps the times at which it was first seen, as within one tick of a coarse clock."""
    real, times = os.stat, {}

    def stat(path, **options):
        found = real(path, **options)
        fields = {name: getattr(found, name) for name in dir(found) if name.startswith("st_")}
        first = times.setdefault(found.st_ino, {name: value for name, value in fields.items() if "time" in name})
        return types.SimpleNamespace(**fields | first)

    monkeypatch.setattr(os, "stat", stat)


def contents(corpus):
    return corpus.fingerprint, corpus.report, list(corpus)


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.parametrize("failure", [KeyError, KeyboardInterrupt, MemoryError, StopIteration])
def test_the_earlier_corpus_opens_as_before_during_a_call_and_after_its_failure(out, failure, version):
    first, names, meanwhile = contents(prepare(ROWS[:9], CHAT, out=out)), set(os.listdir(out)), []

    def step(conversation):
        if conversation["id"] == 2090:
            meanwhile.append(contents(Corpus.open(out)))
            raise failure
        return conversation

    with pytest.raises((failure, RuntimeError)):
        prepare(ROWS, CHAT, out=out, steps=[step], version=version)
    assert [*meanwhile, contents(Corpus.open(out))] == [first, first]
    assert len(set(os.listdir(out)) - names) == (1 if version else 0)  # a shard is kept only if it can be reused


@pytest.mark.parametrize("writes", range(4))
def test_wherever_the_disk_fills_a_call_either_fails_and_changes_nothing_or_succeeds(out, monkeypatch, writes):
    prepare(ROWS[:9], CHAT, out=out)
    count = itertools.count()

    def fsync(_):
        if next(count) >= writes:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    try:
        wanted = len(prepare(ROWS, CHAT, out=out))
    except OSError:
        wanted = 9
    assert len(Corpus.open(out)) == wanted == (2100 if writes == 3 else 9)


def test_a_failure_while_the_processor_is_saved_leaves_the_earlier_one_whole(out, tmp_path, monkeypatch):
    drawing().save(tmp_path / "a.bmp")
    options = {"chat": ChatFormat(processor("llava")), "out": out, "media_folder": tmp_path}
    prepare([PICTURED], **options)
    before = {path: path.read_bytes() for path in out.glob("processor-*/*")}

    def interrupted(_, place):
        place.mkdir(exist_ok=True)
        (place / "tokenizer.json").write_text("{")
        raise KeyboardInterrupt

    monkeypatch.setattr(type(processor("llava")), "save_pretrained", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepare([PICTURED] * 2, **options)
    assert before
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("hashed_bytes", [0, 2**20])
def test_a_source_rewritten_within_a_tick_of_the_clock_is_noticed(
    out, tmp_path, stopped_clock, monkeypatch, hashed_bytes
):
    monkeypatch.setattr(file_signatures, "_HASHED_BYTES", hashed_bytes)
    monkeypatch.setattr(file_signatures, "_TICK_NS", 600 * 10**9)
    for answer in "Yes", "Non":
        (data := tmp_path / "rows.jsonl").write_text(json.dumps(exchanges("q", answer)))
        assert trained(prepare(data, CHAT, out=out)[0], CHAT) == [f"{answer}<|im_end|>"]


def test_a_large_source_that_is_at_rest_is_recognised_without_being_read(tmp_path, monkeypatch):
    (data := tmp_path / "rows.jsonl").write_text("{}")
    for name, value in ("_HASHED_BYTES", 0), ("_TICK_NS", 0), ("content_digest", None):
        monkeypatch.setattr(file_signatures, name, value)
    assert file_signatures.files_signature([data]) == file_signatures.files_signature([data]) is not None


def test_the_encoding_decides_whether_a_folder_is_reused(out, tmp_path):
    (data := tmp_path / "rows.csv").write_bytes(b"question,answer\nq,caf\xe9\n")
    for encoding, answer in ("cp1252", "café"), ("cp1251", "cafй"):
        assert trained(prepare(data, CHAT, out=out, encoding=encoding)[0], CHAT) == [f"{answer}<|im_end|>"]


@pytest.mark.parametrize("size", [(64, 48), (48, 64)])
def test_a_replaced_image_is_refused_until_the_data_is_prepared_again(out, tmp_path, stopped_clock, size):
    chat = ChatFormat(processor("llava"))
    (data := tmp_path / "rows.jsonl").write_text(json.dumps(PICTURED))

    def pixels(corpus):
        return batches(corpus, seq_len=64, global_batch_size=1)[0]["pixel_values"]

    drawing().save(tmp_path / "a.bmp")
    stale = [prepare(data, chat), prepare(data, chat, out=out), Corpus.open(out, chat=chat)]
    old = pixels(stale[0])
    drawing(size, "blue").save(tmp_path / "a.bmp")  # a file of as many bytes
    for corpus in *stale, Corpus.from_examples(stale[0]):
        with pytest.raises(DataError, match=r"line 1: The image .*a\.bmp has been replaced.*Prepare the data again"):
            pixels(corpus)
    np.testing.assert_equal(new := pixels(prepare(data, chat, out=out)), pixels(prepare(data, chat)))
    assert not np.array_equal(new, old)


def test_nothing_that_was_made_under_earlier_rules_is_reused(out, tmp_path, monkeypatch):
    (data := tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[0]))
    with monkeypatch.context() as earlier:
        earlier.setattr(reuse, "RULES", 1)
        first, shards = contents(prepare(data, CHAT, out=out)), set(out.glob("*.arrow"))
    assert contents(Corpus.open(out)) == first
    assert contents(prepare(data, CHAT, out=out)) == first
    assert shards.isdisjoint(out.glob("*.arrow"))


def test_a_reused_folder_logs_its_warnings_once_again(out, tmp_path, caplog):
    (data := tmp_path / "rows.jsonl").write_text(json.dumps(exchanges("Hi.", "", "Well?", "Hello.")))
    for _ in range(2):
        caplog.clear()
        prepare(data, stock("glm4_7"), out=out)
        assert caplog.text.count("empty answer") == 1


def test_a_tilde_stands_for_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[0]))
    for data in "~/rows.jsonl", Path("~"), ["~/*.jsonl"]:
        assert contents(prepare(data, CHAT, out="~/p")) == contents(Corpus.open("~/p"))
    assert len(Corpus.open(tmp_path / "p")) == 1


def test_tensors_and_sets_in_columns_are_stored_as_their_values(out):
    import torch

    columns = {"scores": torch.tensor([[0.5, 2]], dtype=torch.bfloat16), "deep": {"n": torch.tensor(3)}, "tags": {"a"}}
    stored = prepare([exchanges("q", "a", **columns)], CHAT, out=out, ignore=["scores"])[0].origin.columns
    assert stored == {"scores": [[0.5, 2]], "deep": {"n": 3}, "tags": ["a"]}
