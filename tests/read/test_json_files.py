import json

import pytest

from tests.formats.samples import QA, jsonl
from turnpack import DataError, source
from turnpack.read import json_files
from turnpack.read.open_rows import open_rows

LINES, ARRAY = jsonl(QA), json.dumps(QA, indent=1, ensure_ascii=False)
FORMS = {
    "lines": LINES,
    "mark": "\ufeff" + LINES,
    "marks of joined files": "".join("\ufeff" + jsonl([row]) for row in QA),
    "crlf": LINES.replace("\n", "\r\n"),
    "cr": LINES.replace("\n", "\r"),
    "blank lines": "\n \n" + LINES.replace("\n", "\n\t\r\n\n"),
    "no last break": LINES.rstrip(),
    "array": ARRAY,
    "array on a line": json.dumps(QA),
    "array with mark and crlf": "\ufeff" + ARRAY.replace("\n", "\r\n"),
    "array with a last comma": ARRAY[:-1] + ",]",
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in QA),
    "under data": json.dumps({"version": 1.125, "about": {"data": 1}, "data": QA, "rows": 123456}, indent=2),
}


def lines_of(path):
    return [row.origin.line for row in source(path)]


@pytest.mark.parametrize("form", FORMS)
def test_json_is_read_however_it_was_saved_and_under_either_extension(read, write, form):
    for name in "rows.json", "rows.jsonl":
        assert read(path := write(name, FORMS[form])) == list(source(path)) == QA


@pytest.mark.parametrize("size", [1, 3, 16, 50])
def test_no_row_is_lost_or_repeated_where_a_read_ends(read, write, monkeypatch, size):
    rows = [{"text": 'é\\"😀' * n, "n": [-1.5e10, True, None, n]} for n in range(30)]
    monkeypatch.setattr(json_files, "_HEAD", 30)
    monkeypatch.setattr(json_files, "BLOCK_BYTES", size)
    assert read(write("a.json", json.dumps(rows))) == rows
    assert read(write("b.json", json.dumps({"v": 1.25e100, "data": rows, "w": 12345}))) == rows
    assert lines_of(write("c.json", json.dumps(rows, indent=1))) == list(range(2, 272, 9))
    assert read(path := write("d.jsonl", jsonl(rows).replace("\n", "\n\n"))) == list(source(path)) == rows
    assert lines_of(path) == list(range(1, 60, 2))


@pytest.mark.parametrize("layout", ["{}", "[{}]", '{{"data": [{}]}}'])
def test_what_python_writes_beyond_json_is_read(write, layout):
    (row,) = source(write("rows.json", layout.format(json.dumps({"text": "\ud83d", "score": float("nan")}))))
    assert repr(dict(row)) == "{'text': '\\ud83d', 'score': nan}"


def test_only_a_line_feed_ends_a_row(read, write):
    rows = [{"text": "a\u2028b\x85c"}, {"text": "d"}]
    assert read(write("rows.jsonl", jsonl(rows))) == rows


def test_numbers_keys_and_nulls_stay_as_written(read, write):
    text = jsonl([{"a": {"z": 1, "y": None}}, {"a": {"x": "2024-01-01", "z": 1.5}}])
    assert jsonl(read(write("rows.jsonl", text))) == text


def test_the_items_of_an_array_know_their_first_line(write):
    assert lines_of(write("rows.json", ARRAY)) == [2, 6, 10, 14]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (b'{"text": "a",}', "invalid JSON"),
        (b'{"messages": [', "invalid JSON"),
        (b"[1, 2]", "wrong type"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
    ],
)
@pytest.mark.parametrize("at", [0, 2])
def test_a_bad_line_is_named_and_spoils_no_other(read, write, bad, reason, at):
    lines = LINES.encode().splitlines()
    rows = read(path := write("rows.jsonl", b"\n".join([*lines[:at], bad, *lines[at:]])))
    error = rows.pop(at)
    assert (error.reason, rows) == (reason, QA)
    assert str(error).startswith(f"{path}, line {at + 1}: ")


def test_a_bad_byte_in_an_array_spoils_its_own_row_only(read, write):
    rows = read(write("rows.json", ARRAY.encode().replace(b"agent", b"ag\xe9nt")))
    assert "line 10: Found the byte 0xe9" in str(rows.pop(2))
    assert rows == [QA[0], QA[1], QA[3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ARRAY[:-1], "line 18: .*end of the file"),
        (ARRAY.replace('"007"', "007"), "line 12: .*not valid JSON"),
        (ARRAY.replace("},", "}", 1), "line 6: .*Expecting ','"),
        (ARRAY + ARRAY, "line 18: .*text follows"),
        (f'{{"data": {ARRAY}', "line 18: What follows the rows .*not valid JSON"),
        (json.dumps({"data": QA, "system": "Be brief."}), "'system' beside its rows"),
        (f'{{"data": {ARRAY}, "data": {ARRAY}}}', "'data' beside its rows"),
        (ARRAY.encode("utf-16"), "Save the file as UTF-8"),
    ],
)
def test_a_broken_document_is_refused_with_its_line(read, write, text, message):
    with pytest.raises(DataError, match=message):
        read(write("rows.json", text))


def test_a_row_with_a_data_column_is_still_a_row(read, write):
    row = {"text": "a", "data": [{"b": 1}]}
    assert read(write("one.json", json.dumps(row))) == [row]
    assert read(write("two.json", jsonl([{"data": [{"b": 1}]}] * 2))) == [{"data": [{"b": 1}]}] * 2


def test_each_question_of_a_squad_file_is_a_row(read, write):
    questions = [{"question": text, "answers": [{"text": "Brest"}]} for text in ("Where?", "Which port?")]
    articles = [{"title": "Tides", "paragraphs": [{"context": "In Brest.", "qas": questions}, {"qas": []}]}]
    *rows, error = read(write("squad.json", json.dumps({"data": articles, "version": "1.1"})))
    assert rows == [{"title": "Tides", "context": "In Brest.", **question} for question in questions]
    assert error.reason == "missing column"


@pytest.mark.parametrize("start", ["[", '{"data": [', '{"schema": {"fields": {}}, "data": ['])
def test_a_documents_first_rows_come_long_before_its_end_is_read(write, start):
    text = "a" * 2**16
    block = next(open_rows(write("rows.json", start + f'{{"text": "{text}"}},' * 100 + "broken")).blocks())
    assert block.rows()[0] == {"text": text}
    assert block.progress < 0.5
