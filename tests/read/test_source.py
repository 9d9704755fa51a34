import itertools
import pickle

import datasets
import grain
import pandas as pd
import pytest

from tests.formats.samples import QA, TOOL_ROWS, A, U, jsonl, sharegpt
from turnpack import DataError, Normalize, Origin, source
from turnpack.values import ORIGIN


def test_rows_of_several_files_know_their_number_file_and_line(write, tmp_path):
    first, second = write("a.jsonl", "\n" + jsonl(QA[:2])), write("b.csv", pd.DataFrame(QA[2:]).to_csv(index=False))
    rows = source(tmp_path)
    assert isinstance(rows, grain.MapDataset)
    assert list(rows) == QA
    origins = [conversation[ORIGIN] for conversation in rows.map(Normalize())]
    places = [(0, first, 2), (1, first, 3), (2, second, 2), (3, second, 3)]
    assert origins == [Origin(row, str(path), line) for row, path, line in places]
    assert [rows[origin.row] for origin in origins] == QA


@pytest.mark.parametrize("holder", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_a_pickled_chain_gives_the_same_rows_in_the_same_shuffled_order(holder):
    chain = source(holder(TOOL_ROWS * 3)).shuffle(seed=0).map(Normalize()).repeat(2)
    rows = list(chain)
    assert list(pickle.loads(pickle.dumps(chain))) == rows
    assert sorted(row[ORIGIN].row for row in rows) == sorted([*range(6)] * 2)
    assert all(row["tools"] == TOOL_ROWS[row[ORIGIN].row % 2]["tools"] for row in rows)


def test_a_source_over_a_local_file_pickles_as_its_index(write):
    rows = source(write("rows.jsonl", jsonl([{"text": "word " * 1000}] * 500)))
    assert len(pickled := pickle.dumps(rows)) < 20_000
    assert pickle.loads(pickled)[499] == {"text": "word " * 1000}


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("text", [jsonl(QA[1:]), jsonl(QA).replace("Brest", "Dover")])
def test_a_file_that_changed_under_its_source_is_noticed_even_at_the_same_size(write, text, on_error):
    rows = source(path := write("rows.jsonl", jsonl(QA)), on_error=on_error)
    write("rows.jsonl", text)
    with pytest.raises(DataError, match=r"has changed.*Call source\(\) again"):
        rows[0]
    assert source(path)[0] != QA[0]


def test_a_step_that_works_in_place_changes_neither_the_list_nor_the_next_epoch():
    rows = [{"messages": [dict(U), dict(A)]}]
    chain = source(rows).map(lambda row: row["messages"].append(U) or len(row["messages"]))
    assert (chain[0], chain[0], rows) == (3, 3, [{"messages": [U, A]}])


def test_mixed_role_spellings_agree_and_an_unknown_one_is_named_with_its_place(write):
    rows = [sharegpt((user, "Q"), (other, "A")) for user, other in [("human", "gpt"), ("user", "assistant")]]
    path = write("rows.jsonl", jsonl({"conversations": row} for row in [*rows, sharegpt(("narrator", "Once."))]))
    chain = source(path).map(Normalize())
    assert chain[0]["messages"] == chain[1]["messages"] == [U, A]
    with pytest.raises(DataError, match=r"rows\.jsonl, line 3, message 0: The role 'narrator'"):
        chain[2]
    assert len(list(source(path).map(Normalize(on_error="skip")))) == 2


def test_a_line_that_is_no_json_raises_with_its_place(write):
    with pytest.raises(DataError, match=r"rows\.jsonl, line 5: "):
        source(write("rows.jsonl", jsonl(QA) + "{"))[4]


def test_a_row_that_a_maker_drops_keeps_its_place(read):
    rows = source(QA, maker=lambda row: row if row["answer"] == "NA" else None)
    assert [rows[index] for index in range(4)] == [None, None, None, QA[3]]
    assert [getattr(row, "reason", None) for row in read(rows)] == [*["dropped by a step"] * 3, None]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.csv"])
def test_data_without_rows_is_refused(write, name):
    with pytest.raises(DataError, match="no rows"):
        source(write(name, ""))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (None, {}, "No data"),
        (QA, {"maker": "gsm9k"}, "'gsm8k'"),
        (QA, {"split": "test"}, "no splits"),
        (QA, {"config": "main"}, "Hub name"),
        (QA, {"columns": ["question"]}, "dict of names"),
        (QA, {"encoding": "utf-9"}, "encoding='utf-9' is unknown"),
        (QA, {"encoding": "base64"}, "encoding='base64' is unknown"),
        (QA, {"split": ["train"]}, "Give a name"),
        (QA[0], {}, "from a dict"),
    ],
)
def test_impossible_arguments_are_refused_at_once(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        source(data, **options)


def test_a_line_that_cannot_be_parsed_is_skipped_on_request(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"text": "a"}\n{"text": \n{"text": "c"}\n')
    rows = source(path, on_error="skip")
    assert [rows[index] for index in range(3)] == [{"text": "a"}, None, {"text": "c"}]


def shout(row):
    row["messages"][0]["content"] += "!"
    return None if row["id"] % 7 == 3 else row


def shuffled(rows):
    return rows.shuffle(seed=1).repeat(2)[5:]


@pytest.mark.parametrize(
    ("holder", "order"), [*((name, None) for name in ("jsonl", "parquet", "dataset", "stream")), ("list", shuffled)]
)
def test_a_stream_gives_what_indexing_gives_and_resumes_anywhere(write, tmp_path, holder, order):
    rows = [{"id": number, "messages": [U, A]} for number in range(300)]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "rows.parquet")
    held = {"dataset": table, "stream": table.to_iterable_dataset(), "list": rows}
    write("rows.jsonl", jsonl(rows))

    def chain():
        mapped = source(held.get(holder) or tmp_path / f"rows.{holder}").map(shout).map(Normalize())
        return order(mapped) if order else mapped

    indexed = chain()
    wanted = [one for index in range(len(indexed)) if (one := indexed[index]) is not None]
    running, resumed, states = iter(chain().to_iter_dataset()), iter(chain().to_iter_dataset()), []
    for one in wanted:
        states.append(running.get_state())
        assert next(running) == one
    assert (list(running), list(running)) == ([], [])
    for place in len(wanted) - 1, 0, 219, 220, 100:
        resumed.set_state(states[place])
        assert list(itertools.islice(resumed, 40)) == wanted[place : place + 40]
    resumed.set_state({"next_index": len(indexed) - 1})  # as Grain's own stream saved it in earlier releases
    assert list(resumed) == [one for one in [indexed[len(indexed) - 1]] if one]


def test_a_stream_gives_the_rows_before_a_fault_and_each_worker_its_share(write):
    path = write("rows.jsonl", jsonl({"text": str(number)} for number in range(20)) + "{")
    stream = iter(source(path).map(Normalize()).to_iter_dataset())
    assert [row["text"] for row in itertools.islice(stream, 20)] == list(map(str, range(20)))
    with pytest.raises(DataError, match="line 21"):
        next(stream)
    (share := source(path, on_error="skip").to_iter_dataset()).parents[0].set_slice(slice(2, None, 6))
    assert [row["text"] for row in share] == ["2", "8", "14"]
