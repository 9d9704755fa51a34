import gzip
from itertools import cycle

import pytest

from tests.formats.samples import QA
from tests.read.test_files import KINDS, archived
from turnpack import DataError, source


def content(name):
    """Rows for a data file. A note, a file of an unknown format, and one that a folder may pass over stay empty."""
    kind = name.lower().removesuffix(".gz").rpartition(".")[2]
    data = KINDS[kind] if kind in ("jsonl", "json", "csv") and not name.startswith("_") else b""
    return gzip.compress(data) if name.endswith(".gz") else data


@pytest.fixture
def find(write, tmp_path):
    """Writes the files, and gives the names of those that rows come from."""

    def names(files, *patterns, split=None):
        for name in files.split():
            write(name, content(name))
        rows = source([tmp_path / pattern for pattern in patterns or [""]], split=split)
        return " ".join(row.origin.file.removeprefix(f"{tmp_path}/") for row in rows[:: len(QA)])

    return names


@pytest.mark.parametrize(
    ("files", "split", "chosen"),
    [
        ("b.jsonl a.csv sub/c.json.gz", None, "a.csv b.jsonl sub/c.json.gz"),
        ("a.jsonl README.md ._a.jsonl .cache/b.json dataset_infos.json ~$a.csv", None, "a.jsonl"),
        ("a.jsonl b.jsonl", "train", "a.jsonl b.jsonl"),
        ("train-0.csv train-1.csv test.csv", None, "train-0.csv train-1.csv"),
        ("training.jsonl validation.jsonl", None, "training.jsonl"),
        ("train.jsonl more.jsonl", None, "more.jsonl train.jsonl"),
        ("train/test_cases.jsonl test/train_like.jsonl", None, "train/test_cases.jsonl"),
        ("x_train.csv x_val.csv", "validation", "x_val.csv"),
        ("dev.csv validation.csv", "dev", "dev.csv"),
        ("train_1M.csv train_2M.csv", "train_1M", "train_1M.csv"),
        ("part1.csv part10.csv", "part1", "part1.csv"),
        ("latest.csv constraints.csv", None, "constraints.csv latest.csv"),
        ("test.jsonl", None, "test.jsonl"),
        ("chats.jsonl holdout.jsonl", "train", "chats.jsonl"),
        ("benchmark_train.csv benchmark_test.csv", None, "benchmark_train.csv"),
        ("benchmark/train.csv benchmark/test.csv", None, "benchmark/train.csv"),
        ("train.csv gold.csv", "train", "train.csv"),
        ("train.csv gold_prices.csv", None, "gold_prices.csv train.csv"),
        ("all.csv maths.csv", "all", "all.csv maths.csv"),
    ],
)
def test_a_folder_gives_the_data_files_of_one_split_in_order(find, files, split, chosen):
    assert find(files, split=split) == chosen


@pytest.mark.parametrize(
    ("files", "split", "message"),
    [
        ("chats.jsonl test.jsonl", None, "'test.jsonl' may be held-out.*split='train' to read only 'chats.jsonl'"),
        ("train.csv test.csv data.csv", None, "and so may 'data.csv'"),
        ("train_general.jsonl unit_test_writing.jsonl web_dev.jsonl", None, "split='all'"),
        ("val.jsonl test.jsonl", None, "split= to one of those names"),
        ("train.csv gold.csv", None, "'gold.csv' may be held-out"),
        ("chats.csv golden_set_v2.csv", None, "'golden_set_v2.csv' may be held-out"),
        ("train.csv out_of_sample.csv", None, "may be held-out"),
        ("train.jsonl", "test", "found 'train.jsonl'"),
        ("a.jsonl a.jsonl.gz", None, "same rows"),
        ("notes.txt", None, "'notes.txt', in no known format"),
    ],
)
def test_an_unclear_folder_is_refused(find, files, split, message):
    with pytest.raises(DataError, match=message):
        find(files, split=split)


def test_files_that_a_default_split_leaves_out_are_logged(find, caplog):
    assert find("train.csv test.csv") == "train.csv"
    assert "'test.csv'" in caplog.text


HELD_OUT = """test.jsonl TEST.JSONL val.jsonl Dev.jsonl eval.jsonl heldout.jsonl held-out.jsonl Hold_Out.jsonl
    benchmark.jsonl chats_test.jsonl chatsTest.jsonl test-00000-of-00002.jsonl test/a.jsonl testset.jsonl
    tests/a.jsonl train_holdout.jsonl train/test.jsonl do_not_train.jsonl valid2.jsonl.gz held.out.jsonl 测试集.jsonl"""


@pytest.mark.parametrize(("name", "pattern"), list(zip(HELD_OUT.split(), cycle(["", "**/*.*"]))))
def test_a_held_out_file_is_left_out_or_refused_unless_it_is_named(find, tmp_path, name, pattern):
    assert find(f"train_chats.jsonl {name}", pattern) == "train_chats.jsonl"
    (tmp_path / "train_chats.jsonl").rename(tmp_path / "chats.jsonl")
    with pytest.raises(DataError, match="may be held-out"):
        find("", pattern)
    assert find("", pattern, split="train") == "chats.jsonl"
    assert find("", "chats.jsonl", name) == f"chats.jsonl {name}"


@pytest.mark.parametrize("pattern", ["test/eval", "test/eval/*.jsonl"])
def test_a_word_within_another_and_a_folder_above_name_no_split(find, pattern):
    words = "a contest developers evaluators interval latest medieval software_development unit_tests values"
    files = " ".join(f"test/eval/{word}.jsonl" for word in words.split())
    assert find(files, pattern) == files


ROWS = {
    "part-00001": b'{"text": "a"}\n',
    "part-00002": b"one line of text",
    "more": b"q,a\n1,2\n3,4\n",
    "more.txt": "q\ta\n1\t2\n".encode("utf-16"),
    "part-00000.jsonl.1": b'{"text": "a"}\n',
    "_more.jsonl": b'{"text": "a"}\n',
    "more.gz": gzip.compress(b'{"text": "a"}\n'),
    "more.avro": b"Obj\1\0\0",
    "more.xlsx": b"PK\3\4\0\0",
    "more.zip": archived({"rows.jsonl": "{}"}),
}
NO_ROWS = {
    "README": b"a,b\nc,d\n",
    "notes.txt": b"Hello, Ann.\nThese are from May, not June.\n",
    "_SUCCESS": b"{}",
    "_committed_123": b'{"added": []}',
    ".part-00000.jsonl.crc": b"crc\0",
    "part-00000.jsonl.sha256": b"0a1b  part-00000.jsonl",
    "part-00000.jsonl.bak": b'{"text": "a"}\n',
    "run.log": b"10:00:00,120 began\n10:00:01,300 ended\n",
    "clips/a.WAV": b"\0\0",
    "images/0a1b": b"\x89PNG\0",
    "images.zip": archived({"a.png": "\0"}),
    "download.zip": archived({"export/part-00000.jsonl": "{}"}),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_file_that_may_hold_rows_is_not_passed_over(find, write, name):
    write(name, ROWS[name])
    for pattern in "", "*":
        with pytest.raises(DataError, match=f"'{name}' may hold rows"):
            find("part-00000.jsonl", pattern)
    assert find("", "part-*.jsonl") == "part-00000.jsonl"


def test_notes_checksums_copies_and_media_are_no_reason_to_refuse(find, write):
    for name, data in NO_ROWS.items():
        write(name, data)
    assert find("part-00000.jsonl") == "part-00000.jsonl"


def test_a_glob_gives_the_data_files_of_one_split(find):
    assert find("train.csv test.csv README.md ._test.csv", "*", split="all") == "train.csv test.csv"
    assert find("test2.csv", "test*") == "test.csv test2.csv"
    assert find("x/train/a.csv x/test/a.csv", "x/**/*.csv", split="test") == "x/test/a.csv"


def test_a_list_keeps_its_order_and_is_split_as_a_whole(find):
    assert find("b.csv a[1].csv", "b.csv", "a[1].csv") == "b.csv a[1].csv"
    assert find("train.csv test.csv", "train.csv", "test.csv", split="test") == "test.csv"


def test_a_missing_file_is_named(find):
    with pytest.raises(DataError, match=r"no data file at .*gone\.jsonl"):
        find("", "gone.jsonl")


def test_a_file_whose_name_only_happens_to_hold_a_splits_word_is_logged(find, caplog):
    files = "train_general.jsonl unit_test_writing.jsonl web_dev.jsonl"
    assert find(files, split="train") == "train_general.jsonl"
    assert "'unit_test_writing.jsonl', 'web_dev.jsonl' are left out" in caplog.text
    assert "split='all'" in caplog.text
    assert sorted(find("", split="all").split()) == files.split()


def test_asking_for_a_split_leaves_out_the_plainly_named_others_quietly(find, caplog):
    files = "train.csv test-00000-of-00002.csv validation/a.csv README.md LICENSE a.png .git/b.json .DS_Store"
    assert find(files, split="train") == "train.csv"
    assert not caplog.text


def test_all_gives_the_splits_in_their_usual_order_unless_a_file_is_called_so(find):
    assert find("test.csv train_all.csv val.csv", split="all") == "train_all.csv val.csv test.csv"
    assert find("all.csv", split="all") == "all.csv"


@pytest.mark.parametrize("other", ["_y.jsonl", ".y.jsonl", "b.xlsx", "a.zip", "b.txt", "b.xls", "b.jsonl.bak"])
def test_a_file_that_is_passed_over_is_logged(find, caplog, other):
    assert [find(f"a.jsonl {other}", pattern) for pattern in ("", "*", "**")] == ["a.jsonl"] * 3
    assert caplog.text.count(f"{other!r} is left out") == 3


def test_a_file_that_a_folder_passes_over_is_read_by_its_path_or_its_ending(find, write):
    for name in "_y.jsonl", "b.txt", "c.xlsx":
        write(name, KINDS[name.partition(".")[2]])
    assert find("a.jsonl", "_y.jsonl", "*.txt", "c.xlsx") == "_y.jsonl b.txt c.xlsx"


def test_a_folder_of_spreadsheets_gives_them_but_not_its_notes(find, write, caplog):
    write("a.xlsx", KINDS["xlsx"])
    write("b.txt", KINDS["txt"])
    assert find("notes.txt") == "a.xlsx b.txt"
    assert "'notes.txt'" in caplog.text


@pytest.mark.parametrize("pattern", ["data", "data/**/*.jsonl"])
def test_links_are_followed_once(find, write, tmp_path, caplog, pattern):
    write("data/a.jsonl", KINDS["jsonl"])
    write("b", KINDS["jsonl"])
    links = {"b.jsonl": "../b", "more": "../far", "up": "..", "here": ".", "latest.jsonl": "a.jsonl"}
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    assert find("far/c.jsonl", pattern) == "data/a.jsonl data/b.jsonl data/more/c.jsonl"
    assert "'latest.jsonl'" in caplog.text
    (tmp_path / "data/gone.jsonl").symlink_to("nowhere")
    with pytest.raises(DataError, match=r"'gone\.jsonl' may hold rows"):
        find("", pattern)


def test_the_files_of_a_prepared_corpus_are_no_data(find, caplog):
    stem = f"out/shard-00000-{'0' * 16}"
    own = f"{stem}-{'1' * 16}.arrow {stem}-{'1' * 32}.partial out/manifest.json out/processor-00000-{'2' * 16}/a.json"
    assert find(f"a.jsonl out/.turnpack-journal {own}") == "a.jsonl"
    assert not caplog.text
