import pytest

from turnpack import DataError
from turnpack.rows.readers.find_files import find_files


@pytest.fixture
def find(write, tmp_path):
    def names(files, *patterns, split=None):
        for name in files.split():
            write(name, "")
        found = find_files([str(tmp_path / pattern) for pattern in patterns or [""]], split)
        return " ".join(file.name.removeprefix(f"{tmp_path}/") for file in found)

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
    ],
)
def test_a_folder_gives_the_data_files_of_one_split_in_order(find, files, split, chosen):
    assert find(files, split=split) == chosen


@pytest.mark.parametrize(
    ("files", "split", "message"),
    [
        ("chats.jsonl test.jsonl", None, "No file .* 'train'"),
        ("train.jsonl", "test", "found 'train.jsonl'"),
        ("a.jsonl a.jsonl.gz", None, "same rows"),
        ("notes.txt", None, "'notes.txt', in no known format"),
    ],
)
def test_an_unclear_folder_is_refused(find, files, split, message):
    with pytest.raises(DataError, match=message):
        find(files, split=split)


def test_files_that_a_default_split_leaves_out_are_logged(find, caplog):
    assert find("train.csv test.csv more.csv") == "train.csv"
    assert "'more.csv'" in caplog.text


def test_a_glob_gives_every_data_file_that_it_matches(find):
    assert find("train.csv test.csv README.md ._test.csv", "*") == "test.csv train.csv"
    assert find("x/train/a.csv x/test/a.csv", "x/**/*.csv", split="test") == "x/test/a.csv"


def test_a_list_keeps_its_order_and_is_split_as_a_whole(find):
    assert find("b.csv a[1].csv", "b.csv", "a[1].csv") == "b.csv a[1].csv"
    assert find("train.csv test.csv", "train.csv", "test.csv", split="test") == "test.csv"


def test_a_missing_file_is_named(find):
    with pytest.raises(DataError, match=r"no data file at .*gone\.jsonl"):
        find("", "gone.jsonl")


@pytest.mark.parametrize("split", [None, "train"])
def test_a_file_whose_name_only_happens_to_hold_a_splits_word_is_logged(find, caplog, split):
    files = "train_general.jsonl unit_test_writing.jsonl web_dev.jsonl"
    assert find(files, split=split) == "train_general.jsonl"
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


@pytest.mark.parametrize("pattern", ["", "*", "**"])
@pytest.mark.parametrize("other", ["_y.jsonl", ".y.jsonl", "b.xlsx", "a.zip", "b.txt", "b.xls", "b.jsonl.bak"])
def test_a_file_that_is_passed_over_is_logged(find, caplog, other, pattern):
    assert find(f"a.jsonl {other}", pattern) == "a.jsonl"
    assert f"{other!r} is left out" in caplog.text


def test_a_file_that_a_folder_passes_over_is_read_by_its_path_or_its_ending(find):
    assert find("a.jsonl _y.jsonl b.txt c.xlsx", "_y.jsonl", "*.txt", "c.xlsx") == "_y.jsonl b.txt c.xlsx"


def test_a_folder_of_spreadsheets_gives_them_but_not_its_notes(find, write, caplog):
    write("b.txt", "question\tanswer".encode("utf-16"))
    assert find("a.xlsx notes.txt") == "a.xlsx b.txt"
    assert "'notes.txt'" in caplog.text


@pytest.mark.parametrize("pattern", ["data", "data/**/*.jsonl"])
def test_links_are_followed_once(find, write, tmp_path, caplog, pattern):
    write("data/a.jsonl", "")
    links = {"b.jsonl": "../b", "more": "../far", "up": "..", "here": ".", "gone.jsonl": "x", "latest.jsonl": "a.jsonl"}
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    assert find("b far/c.jsonl", pattern) == "data/a.jsonl data/b.jsonl data/more/c.jsonl"
    assert "'gone.jsonl'" in caplog.text
    assert "'latest.jsonl'" in caplog.text


def test_the_files_of_a_prepared_corpus_are_no_data(find, caplog):
    stem = f"out/shard-00000-{'0' * 16}"
    own = f"{stem}-{'1' * 16}.arrow {stem}-{'1' * 32}.partial out/manifest.json out/processor-00000-{'2' * 16}/a.json"
    assert find(f"a.jsonl out/.turnpack-journal {own}") == "a.jsonl"
    assert not caplog.text
