import os
import pickle

import datasets
import pandas as pd
import pytest

from tests.formats.samples import jsonl
from turnpack.read.open_rows import open_rows

ROWS = [{"question": f"What is {number} doubled?", "answer": str(2 * number)} for number in range(1100)]
WRITERS = {
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path, orient="records"),
    "csv": lambda frame, path: frame.to_csv(path),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "feather": lambda frame, path: frame.to_feather(path),
}


@pytest.fixture(params=[*WRITERS, "list", "dataset"])
def stored(request, tmp_path):
    def store(rows):
        if request.param not in WRITERS:
            return rows if request.param == "list" else datasets.Dataset.from_list(rows)
        WRITERS[request.param](pd.DataFrame(rows), path := tmp_path / f"rows.{request.param}")
        return path

    return store


def digests(data):
    return [block.digest().hex() for block in open_rows(data).blocks()]


def test_a_digest_depends_on_nothing_of_the_process():
    assert digests([{"text": "a", "n": [1, None]}]) == ["6d8feb1575e0a417ee6139fca0bc8d20"]


def test_a_changed_row_changes_the_digest_of_its_own_block(stored):
    before = digests(stored(ROWS))
    assert digests(stored(ROWS)) == before
    for end in 0, -1:
        rows = list(ROWS)
        rows[end] = rows[end] | {"question": rows[end]["question"].replace("?", "!")}
        assert digests(stored(rows))[end] != before[end]


def test_a_pickled_block_holds_its_own_rows_and_little_else(stored):
    for block in open_rows(stored(ROWS)).blocks():
        rows = ROWS[block.first : block.first + len(block)]
        assert block.rows()[0] == rows[0]
        copy = pickle.loads(pickled := pickle.dumps(block))
        assert len(pickled) < 1.5 * len(jsonl(rows)) + 1000
        assert (copy.rows()[-1], copy.origin(0)) == (rows[-1], block.origin(0))


def test_the_stamp_changes_when_a_file_is_rewritten_with_its_old_time(write):
    path = write("rows.jsonl", '{"text": "a"}')
    before, stat = open_rows(path).signature, path.stat()
    assert open_rows(path).signature == before
    write("new.jsonl", '{"text": "b"}').replace(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert open_rows(path).signature != before
