import itertools
import json

import pandas as pd
import pytest

from tests.formats.samples import jsonl
from turnpack import DataError, source

ROWS = [{"question": "Café?", "answer": "“Oui”, à 5 €.\nMerci."}, {"question": "Tea?", "answer": "No."}]
TEXTS = {
    "jsonl": jsonl(ROWS),
    "json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "frame.json": pd.DataFrame(ROWS).to_json(force_ascii=False),
    "csv": pd.DataFrame(ROWS).to_csv(index=False, lineterminator="\r\n"),
    "txt": pd.DataFrame(ROWS).to_csv(index=False, sep="\t", lineterminator="\r\n"),
}


@pytest.mark.parametrize(
    ("kind", "encoding"),
    [*itertools.product(TEXTS, ["cp1252", "utf-16"]), ("jsonl", "utf-16-le"), ("csv", "utf-16-be"), ("json", "utf-32")],
)
def test_another_encoding_is_never_guessed_and_the_option_that_the_error_names_reads_it(write, kind, encoding):
    path = write(f"rows.{kind}", TEXTS[kind].encode(encoding))
    with pytest.raises(DataError, match=r"rows\..*line \d.*not UTF-8.*encoding="):
        source(path)[0]
    assert list(source(path, encoding=encoding)) == ROWS


def test_a_character_may_straddle_two_reads(write):
    rows = [{"text": "茶" * 100_000}, {"text": "a" + "茶" * 100_000}, {"text": "😀\u2028\x85"}]
    assert list(source(write("rows.jsonl", jsonl(rows).encode("gb18030")), encoding="GB18030")) == rows


def test_a_wrong_encoding_is_refused_with_the_line(read, write):
    with pytest.raises(DataError, match="line 3: The file is not in encoding='cp1252'"):
        read(write("rows.csv", b"text\na\n\x81\n"), encoding="windows-1252")


@pytest.mark.parametrize("encoding", ["UTF8", "utf-8-sig"])
def test_under_any_name_of_utf_8_a_bad_byte_spoils_only_its_row(read, write, encoding):
    error, row = read(write("rows.csv", b"\xef\xbb\xbftext\n\xe9\nb\n"), encoding=encoding)
    assert (error.reason, row) == ("not UTF-8", {"text": "b"})
