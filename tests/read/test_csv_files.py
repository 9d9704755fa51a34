import csv
import io
import random

import pytest

from tests.formats.samples import QA
from turnpack import DataError, Normalize, source


def table(header=("question", "answer"), **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows([header, *(r.values() for r in QA)])
    return text.getvalue()


FORMS = {
    "mark": "\ufeff" + table(),
    "crlf": table().replace("\n", "\r\n"),
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "bars": table(delimiter="|"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "declared separator": "sep=;\n" + table(delimiter=";"),
    "title": "Questions\n\n" + table(),
    "title with a comma": "Export, March\n,\n" + table(),
    "padded title": "Quiz;\n" + table(delimiter=";"),
    "loud header": table((" QUESTION", "Answer ")),
    "empty rows": table() + ",\n\n , \n",
    "space after commas": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "header again": table().replace("The agent", "\ufeffquestion,answer\nThe agent"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_is_read_however_it_was_saved(read, write, form):
    assert list(map(Normalize(), read(write("rows.csv", FORMS[form])))) == list(map(Normalize(), QA))


def test_cells_stay_text(read, write):
    cells = ["007", "NA", "null", "1.0", "TRUE", "2024-01-02", " padded ", "text", "| input | output |"]
    assert read(write("rows.csv", "\n".join(["text", *cells]))) == [{"text": cell} for cell in cells]


def test_commas_in_a_tsv_of_one_column_are_text(read, write):
    assert read(write("rows.tsv", "text\nOne, two.\n")) == [{"text": "One, two."}]


def test_the_index_that_pandas_writes_is_no_column(read, write):
    assert read(write("rows.csv", ",question,answer\n0,Q,A\n")) == [{"question": "Q", "answer": "A"}]


def test_named_columns_show_where_the_header_is(read, write):
    path = write("rows.csv", "Export, March\nFrage;Antwort\nQ;A\n")
    assert read(path, columns={"question": "frage", "answer": "antwort"}) == [{"Frage": "Q", "Antwort": "A"}]


def test_lines_count_titles_and_breaks_within_cells(write):
    assert [row.origin.line for row in source(write("rows.csv", FORMS["title"]))] == [4, 5, 7, 8]


@pytest.mark.parametrize("header", [b"question,answer", b"question,answer,"])
@pytest.mark.parametrize(
    ("line", "message"),
    [(b"Q,A, and more", "3 cell"), (b"Q", "1 cell"), (b'Q,"A" more', "double that quote"), (b"Q,caf\xe9", "0xe9")],
)
def test_a_bad_line_is_named_and_spoils_no_other(read, write, header, line, message):
    first, error, last = read(write("rows.csv", b"\n".join([header, b"a,b", line, b"c,d"])))
    assert (first["answer"], last["answer"], error.origin.line) == ("b", "d", 3)
    assert message in str(error)


def test_a_quote_that_swallows_rows_stops_the_file(read, write):
    with pytest.raises(DataError, match=r"line 2: .*quote"):
        read(write("rows.csv", 'question,answer\na,"b\nc,d\ne,f\n'))


def test_a_column_named_twice_is_refused(read, write):
    with pytest.raises(DataError, match="line 1: The header has two columns named 'answer'"):
        read(write("rows.csv", "question,answer,Answer\na,b,c\n"))


@pytest.mark.parametrize(
    "rows",
    [
        [('"Hamlet" is by whom?', "Shakespeare"), ("Q2", 'a nail of 5"')],
        [('"Hamlet is by whom?', "Shakespeare"), ("Q2", "A2"), ("Q3", 'a nail of 5"')],
        [("Q1", '"To be, or not'), ("Q2", "A2"), ("Q3", "A3")],
        [("Q1", '"To be'), ("Q2", '"or not'), ('"Q3', 'a nail of 5"')],
        [("Q1", '"Yes," he said, "I do."'), ("Q2", '"')],
    ],
)
def test_quotes_in_cells_that_were_just_joined_with_tabs_are_text(read, write, rows):
    path = write("rows.tsv", "\n".join(map("\t".join, [("question", "answer"), *rows])))
    assert [tuple(row.values()) for row in read(path)] == rows
    assert [row.origin.line for row in source(path)] == list(range(2, len(rows) + 2))


def test_cells_that_a_spreadsheet_quoted_are_read_rightly_or_refused(read, write):
    rng, refused = random.Random(0), 0
    for _ in range(100):
        rows = [["a" + "".join(rng.choices('ab "\t\n,', k=rng.randrange(7))) for _ in "qa"] for _ in range(3)]
        csv.writer(text := io.StringIO(), "excel-tab").writerows([("question", "answer"), *rows])
        try:
            assert [list(row.values()) for row in read(write("rows.tsv", text.getvalue()))] == rows
        except DataError:
            refused += 1
    assert refused < 10  # most of these cells hold a tab or a line break, and few of a spreadsheet's hold both


def test_quoted_and_plain_rows_may_stand_in_one_file(read, write):
    text = 'question\tanswer\n"Hamlet" is?\tA play\nCode?\t"def f():\n\treturn 1"\nQuote?\t"""Hi""\nor\tho"\n'
    assert [row["answer"] for row in read(write("rows.tsv", text))] == [
        "A play",
        "def f():\n\treturn 1",
        '"Hi"\nor\tho',
    ]


def test_lines_that_may_be_one_row_or_two_are_refused_and_either_advice_works(read, write):
    with pytest.raises(DataError, match="line 2: A quote opens here and closes on line 3"):
        read(write("rows.tsv", 'question\tanswer\nQ1\t"To be\nQ2\t5"\n'))
    mended = read(write("rows.tsv", 'question\tanswer\nQ1\t"""To be"\nQ2\t"5"""\n'))
    assert [row["answer"] for row in mended] == ['"To be', '5"']
    assert read(write("rows.csv", 'question,answer\nQ1,"To be\nQ2\t5"\n'))[0]["answer"] == "To be\nQ2\t5"


def test_the_advice_for_a_bad_line_gives_its_cells(read, write):
    rows = read(write("rows.csv", 'question,answer\nQ,"A, and more"\nQ,"""A"" more"\n'))
    assert [row["answer"] for row in rows] == ["A, and more", '"A" more']


@pytest.mark.parametrize("text", ["Once upon a time.\nThe end.", "Once, upon a time.\nSo, it ends.", '{"a": 1}'])
def test_a_text_file_that_is_no_table_is_refused(read, write, text):
    with pytest.raises(DataError, match="tabs between its cells"):
        read(write("story.txt", text))


def test_the_processs_own_limit_on_cells_is_neither_changed_nor_obeyed(write):
    before = csv.field_size_limit(5)
    try:
        (row,) = source(write("rows.csv", "question,answer\nQ," + "x" * 200_000))
        assert (csv.field_size_limit(), len(row["answer"])) == (5, 200_000)
    finally:
        csv.field_size_limit(before)
