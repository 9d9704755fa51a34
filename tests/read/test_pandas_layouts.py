import json

import pandas as pd
import pytest

from tests.formats.samples import QA, TOOL_ROWS, A, U
from turnpack import DataError, source
from turnpack.read import json_files

INDICES = {"counted": None, "shuffled": [10, 2, 33, 1], "named": list("wxyz")}


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("orient", [None, "index", "split", "records", "table"])
def test_every_orient_with_names_gives_the_frames_rows(write, orient, index):
    for rows, indent in (QA, None), (TOOL_ROWS * 2, 2), ([{"text": text} for text in "abcd"], 2):
        found = source(write("rows.json", pd.DataFrame(rows, INDICES[index]).to_json(orient=orient, indent=indent)))
        assert [{name: cell for name, cell in row.items() if name != "index"} for row in found] == rows


@pytest.mark.parametrize("orient", [None, "index", "split"])
def test_columns_need_no_known_names_and_gaps_are_null(read, write, orient):
    rows = [{"data": "2024-01-02", "b": None}, {"data": "007", "b": "1"}]
    assert read(write("rows.json", pd.DataFrame(rows).to_json(orient=orient))) == rows


def test_the_limit_on_a_row_is_no_limit_on_a_column(read, write, monkeypatch):
    monkeypatch.setattr(json_files, "_HEAD", 64)
    monkeypatch.setattr(json_files, "BLOCK_BYTES", 64)
    monkeypatch.setattr(json_files, "MAX_ROW_BYTES", 200)
    assert read(write("rows.json", pd.DataFrame(QA * 99).to_json())) == QA * 99


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": U, "completion": A},
        {"chosen": {"messages": [U, A]}, "rejected": {"messages": [U, A]}},
        {"request": {"messages": [U]}, "response": {"choices": []}},
        {"input": {"messages": [U]}},
        {"input": {}},
    ],
)
def test_one_row_that_holds_only_objects_is_no_frame(read, write, row):
    assert read(write("row.json", json.dumps(row))) == [row]


def test_rows_without_names_are_refused(read, write):
    errors = read(write("rows.json", pd.DataFrame(QA).to_json(orient="values")))
    errors += read(write("short.json", '{"columns": ["question", "answer"], "data": [["Q"]]}'))
    assert [type(error) for error in errors] == [DataError] * 5


def test_a_cell_that_was_edited_away_is_null(read, write):
    path = write("rows.json", '{"question": {"1": "R"}, "answer": {"0": "A", "1": "B"}}')
    assert read(path) == [{"question": "R", "answer": "B"}, {"question": None, "answer": "A"}]
