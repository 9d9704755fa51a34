import json
import os

import datasets
import pandas as pd
import pytest

from tests.formats.samples import QA, A, U, call, calling, jsonl
from turnpack import DataError, source
from turnpack.read.open_rows import open_rows

MIXED = [{"messages": [U, calling(call("bake", minutes=minutes, day="2024-01-02")), A]} for minutes in (1, 1.5)]


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture
def repository(write):
    def folder(kind, options=None, **configs):
        card = []
        for config, splits in configs.items():
            files = [{"split": split, "path": f"{config}/{split}.{kind}"} for split in splits]
            card.append({"config_name": config, "data_files": files, **(options or {})})
            for split, content in splits.items():
                write(f"repo/{config}/{split}.{kind}", content)
        return str(write("repo/README.md", f"---\nconfigs: {json.dumps(card)}\n---\n").parent)

    return folder


def parquet(rows):
    return pd.DataFrame(rows).to_parquet()


def test_config_and_split_choose_the_rows(read, repository):
    path = repository("parquet", a={"train": parquet(QA[:2]), "test": parquet(QA[2:3])}, b={"sft": parquet(QA[3:])})
    assert read(path, config="a") == QA[:2]
    assert read(path, config="a", split="test") == QA[2:3]
    assert read(path, config="a", split="train[1:]") == QA[1:2]
    assert read(path, config="b") == QA[3:]
    with pytest.raises(DataError, match=r"no split 'dev'\. Set split= to one of 'train', 'test'"):
        read(path, config="a", split="dev")
    with pytest.raises(DataError, match=r"(?s)\['a', 'b'\].*config="):
        read(path)


def test_json_of_a_repository_does_not_pass_through_arrow(read, repository):
    assert jsonl(read(repository("jsonl", main={"train": jsonl(MIXED)}))) == jsonl(MIXED)


def test_csv_cells_of_a_repository_stay_text(read, repository):
    assert read(repository("csv", main={"train": "question,answer\nNA,007\n"})) == [{"question": "NA", "answer": "007"}]


def test_name_config_and_revision_reach_datasets(read, repository, monkeypatch):
    path, real, asked = repository("jsonl", main={"train": jsonl(QA)}), datasets.load_dataset_builder, []

    def builder(name, config, revision):
        asked.append((name, config, revision))
        return real(path, config)

    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    assert read("someone/quiz", config="main", revision="v2") == QA
    assert read(None, maker="gsm8k") == read("openai/gsm8k", maker="gsm8k") == QA
    assert asked == [("someone/quiz", "main", "v2"), *[("openai/gsm8k", "main", None)] * 2]


def test_a_name_that_cannot_be_loaded_says_that_it_is_no_file_either(read, monkeypatch):
    def builder(*_, **__):
        raise FileNotFoundError("Not there.")

    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    with pytest.raises(DataError, match=r"data/chats is no local file.*Not there"):
        read("data/chats")


@pytest.mark.parametrize(
    "location", ["data/chats.jsonl", "./chats", "/nowhere/chats", "a/b/c", "data/*", "memory://a/b"]
)
def test_a_path_is_not_taken_for_a_hub_name(location):
    with pytest.raises(DataError, match="Found no data file"):
        source(location)


def test_saved_and_loaded_splits_give_train_unless_another_is_named(read, tmp_path):
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(QA[:1]), train=datasets.Dataset.from_list(QA[1:]))
    splits.save_to_disk(tmp_path / "saved")
    for data in splits, tmp_path / "saved":
        assert (read(data), read(data, split="test")) == (QA[1:], QA[:1])
        with pytest.raises(DataError, match="one of 'test', 'train'"):
            read(data, split="dev")


NUMBERED = [{"question": f"Q{number}", "answer": f"A{number}"} for number in range(37)]
SPLITS = [
    datasets.Split.TEST,
    datasets.Split.ALL,
    "all",
    "test+train",
    "train[3:-4]+test[:50%]",
    "train[:999]",
    datasets.ReadInstruction("test"),
    datasets.ReadInstruction("train", from_=15, to=85, unit="%") + datasets.ReadInstruction("test", to=2, unit="abs"),
]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_every_spelling_of_a_split_gives_the_rows_that_datasets_gives(read, repository, tmp_path, kind):
    stored = {"jsonl": jsonl, "parquet": parquet}[kind]
    path = repository(kind, main={"train": stored(NUMBERED[:30]), "test": stored(NUMBERED[30:])})
    (loaded := datasets.load_dataset(path)).save_to_disk(tmp_path / "saved")
    for split in SPLITS if kind == "jsonl" else SPLITS[-1:]:
        wanted = datasets.load_dataset(path, split=split).to_list()
        for data in path, f"{path}/main", loaded, tmp_path / "saved":
            assert read(data, split=split) == wanted, (data, split)
        assert list(source(path, split=split)) == wanted
    assert len({open_rows(path, split=split).signature for split in ("train", "train[:1]", "train[:2]", "all")}) == 4


@pytest.mark.parametrize(("split", "message"), [("train[a:]", "as in 'train"), ("train+dev", "no split 'dev'")])
def test_a_wrong_instruction_is_refused(read, repository, split, message):
    with pytest.raises(DataError, match=message):
        read(repository("jsonl", main={"train": jsonl(QA)}), split=split)


def test_a_slice_keeps_cells_as_text(read, repository):
    path = repository("csv", main={"train": "question,answer\nNA,007\nQ,1\n"})
    assert read(path, split="train[:1]") == [{"question": "NA", "answer": "007"}]


@pytest.mark.parametrize(
    ("options", "content", "question"),
    [
        ({"sep": "^"}, "question^answer\na,b;c^007\n", "a,b;c"),
        ({"delimiter": "::"}, "question::answer\nNA::007\n", "NA"),
        ({"quotechar": "'"}, "question,answer\n'a,b',007\n", "a,b"),
        ({"quoting": 3}, 'question,answer\n"a",007\n', '"a"'),
        ({"escapechar": "\\"}, "question,answer\na\\,b,007\n", "a,b"),
        ({"comment": "#"}, "question,answer\n# no,row\nNA,007\n", "NA"),
        ({"column_names": ["question", "answer"]}, "NA,007\n", "NA"),
        ({"skiprows": 1}, "input,output\nquestion,answer\nNA,007\n", "NA"),
        (
            {"header": 1, "nrows": 1, "usecols": ["question", "answer"]},
            "a,b,c\nquestion,answer,id\nQ,007,1\nR,S,2",
            "Q",
        ),
        ({"encoding": "cp1252"}, "question,answer\ncafé,007\n".encode("cp1252"), "café"),
        ({"encoding": "utf-16", "quoting": 3}, "question,answer\ncafé,007\n".encode("utf-16"), "café"),
    ],
)
@pytest.mark.filterwarnings("ignore:Falling back to the 'python' engine")
def test_a_cards_csv_options_are_obeyed_and_cells_stay_text(read, repository, options, content, question):
    assert read(repository("csv", options, main={"train": content})) == [{"question": question, "answer": "007"}]


@pytest.mark.parametrize(("kind", "text"), [("csv", "text\ncafé\n"), ("jsonl", '{"text": "café"}'), ("txt", "café")])
def test_encoding_reaches_the_files_of_a_repository(read, repository, kind, text):
    path = repository(kind, main={"train": text.encode("cp1252")})
    with pytest.raises(DataError, match="encoding="):
        source(path)[0]
    assert read(path, encoding="cp1252") == [{"text": "café"}]


def test_a_repositorys_table_that_is_written_again_is_read_again(read, repository):
    for rows in NUMBERED[:2], NUMBERED[2:4]:
        path = repository("parquet", main={"train": parquet(rows)})
        os.utime(f"{path}/main/train.parquet", (0, 0))
        assert read(path) == rows


def test_the_stamp_of_a_dataset_on_disk_follows_what_was_done_to_it(tmp_path):
    datasets.Dataset.from_list(NUMBERED).save_to_disk(tmp_path / "saved")

    def stamps():
        data = datasets.load_from_disk(tmp_path / "saved")
        views = [data, data.select([0, 2]), data.select([2, 0]), data.select(range(2)), data.remove_columns("answer")]
        return [open_rows(view).signature for view in views]

    assert len(set(first := stamps()) - {None}) == 5
    assert stamps() == first


def test_a_held_out_file_that_datasets_takes_for_training_data_is_refused(read, write):
    write("repo/chats.jsonl", jsonl(QA[1:]))
    write("repo/holdout.jsonl", jsonl(QA[:1]))
    path = write("repo/README.md", "---\nconfigs: [{config_name: default, data_files: '*.jsonl'}]\n---\n").parent
    with pytest.raises(DataError, match=r"'holdout\.jsonl', which may be held-out"):
        read(path)
    assert len(read(path, split="train")) == len(QA)
