import bz2
import gzip
import io
import json
import lzma
import zipfile
from itertools import product

import fsspec
import pandas as pd
import pyarrow as pa
import pytest

from tests.formats.samples import QA, jsonl
from turnpack import DataError, source


def arrow(opener):
    table = pa.Table.from_pylist(QA)
    with opener(sink := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    return sink.getvalue()


def workbook():
    pd.DataFrame(QA).to_excel(sink := io.BytesIO(), index=False)
    return sink.getvalue()


def archived(members):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return sink.getvalue()


def zipped(data, *others):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        for name in ("__MACOSX/._rows", "rows", *others):
            archive.writestr(name, data)
    return sink.getvalue()


KINDS = {
    "jsonl": jsonl(QA).encode(),
    "ndjson": jsonl(QA).encode(),
    "json": json.dumps(QA, indent=2).encode(),
    "csv": pd.DataFrame(QA).to_csv(index=False).encode(),
    "tsv": pd.DataFrame(QA).to_csv(index=False, sep="\t").encode(),
    "txt": pd.DataFrame(QA).to_csv(index=False, sep="\t", lineterminator="\r\n").encode(),
    "xlsx": workbook(),
    "parquet": pd.DataFrame(QA).to_parquet(),
    "arrow": arrow(pa.ipc.new_stream),
    "feather": arrow(pa.ipc.new_file),
}
CODECS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".zip": zipped,
}


@pytest.mark.parametrize(
    ("kind", "codec"), [*product(KINDS, ["", ".gz"]), *product(["json", "parquet"], list(CODECS)[1:])]
)
def test_every_format_and_compression_gives_the_same_rows(read, write, kind, codec):
    data = CODECS.get(codec, bytes)(KINDS[kind])
    assert read(write(f"rows.{kind}{codec}", data)) == QA
    assert read(write(f"LOUD.{kind}{codec}".upper(), data)) == QA


@pytest.mark.parametrize("codec", CODECS)
def test_a_compressed_file_that_was_cut_short_is_refused(read, write, codec):
    with pytest.raises(DataError, match=r"Cannot read .*rows\.jsonl"):
        read(write(f"rows.jsonl{codec}", CODECS[codec](KINDS["jsonl"])[:-12]))


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather", "xlsx"])
def test_a_table_that_was_cut_short_is_refused(read, write, kind):
    with pytest.raises(DataError, match="not a whole"):
        read(write(f"rows.{kind}", KINDS[kind][:-40]))


def test_an_archive_of_several_files_is_not_read_in_part(read, write):
    with pytest.raises(DataError, match="holds 2 files"):
        read(write("rows.jsonl.zip", zipped(KINDS["jsonl"], "more")))


def test_an_unknown_extension_is_answered_with_the_known_ones(read, write):
    with pytest.raises(DataError, match=r"rows\.ods.*\.jsonl"):
        read(write("rows.ods", b"PK"))


class Store(fsspec.AbstractFileSystem):
    """Hands out the buffered files that object stores have."""

    protocol = "teststore"

    def info(self, path, **_):
        return {"name": path, "type": "file", "size": len(self.cat_file(path))}

    def cat_file(self, path, start=None, end=None, **_):
        return KINDS[path.rpartition(".")[2]][start:end]


@pytest.mark.parametrize("kind", KINDS)
def test_files_of_a_remote_store_are_read_like_local_ones(read, kind):
    fsspec.register_implementation("teststore", Store, clobber=True)
    assert read(f"teststore://bucket/rows.{kind}") == QA


@pytest.mark.parametrize(("kind", "name"), [*product(KINDS, ["export.zip"]), ("jsonl", "export.jsonl.zip")])
def test_an_archive_gives_the_rows_of_its_data_files(read, write, caplog, kind, name):
    members = {f"export/{part}.{kind}": KINDS[kind] for part in "ba"}
    path = write(name, archived(members | {"README.txt": "a\tb", "__MACOSX/export/._a.csv": ""}))
    assert read(path) == QA * 2
    assert source(path)[len(QA)].origin.file == f"{path}/export/b.{kind}"
    assert not caplog.text


def test_a_member_may_be_compressed_itself(read, write):
    assert read(write("a.zip", archived({"rows.jsonl.gz": gzip.compress(KINDS["jsonl"])}))) == QA


@pytest.mark.parametrize("given", ["training_data.zip", "*.zip", ""])
def test_an_archive_has_splits_as_a_folder_does(read, write, tmp_path, caplog, given):
    members = {"training_data/train.jsonl": jsonl(QA[1:]), "training_data/test.jsonl": jsonl(QA[:1])}
    write("training_data.zip", archived(members))
    assert read(tmp_path / given) == QA[1:]
    assert "'test.jsonl' is left out" in caplog.text
    assert read(tmp_path / given, split="test") == QA[:1]
    assert read(tmp_path / given, split="all") == QA[1:] + QA[:1]


def test_archives_may_be_the_splits_themselves(read, write, tmp_path):
    write("train.zip", archived({"rows.jsonl": jsonl(QA[1:])}))
    write("test.zip", archived({"rows.jsonl": jsonl(QA[:1])}))
    assert (read(tmp_path), read(tmp_path, split="test")) == (QA[1:], QA[:1])


def test_an_archive_without_data_is_refused_and_what_it_holds_is_named(read, write, caplog):
    with pytest.raises(DataError, match="no data file"):
        read(write("a.zip", archived({"rows.ods": "", "inner.zip": archived({"rows.jsonl": jsonl(QA)})})))
    assert "'rows.ods'" in caplog.text
    assert "'inner.zip'" in caplog.text


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("name", ["a.zip", "a.jsonl.zip"])
def test_an_archive_with_two_members_of_one_name_is_refused(read, write, name):
    with zipfile.ZipFile(path := write(name, archived({"rows.jsonl": jsonl(QA[:1])})), "a") as archive:
        archive.writestr("rows.jsonl", jsonl(QA[1:]))
    with pytest.raises(DataError, match=r"more than one member named 'rows\.jsonl'"):
        read(path)


@pytest.mark.parametrize(("other", "message"), [("holdout.jsonl", "may be held-out"), ("part-1", "may hold rows")])
def test_an_archive_is_refused_where_a_folder_would_be(read, write, other, message):
    with pytest.raises(DataError, match=message):
        read(write("a.zip", archived({"data/part-0.jsonl": jsonl(QA), f"data/{other}": jsonl(QA)})))


def test_two_columns_of_one_name_are_refused(read, write):
    table = pa.table([["a"], ["b"]], names=["text", "text"])
    with pa.ipc.new_file(sink := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    for data in write("a.arrow", sink.getvalue()), pd.DataFrame([["a", "b"]], columns=["text", "text"]):
        with pytest.raises(DataError, match="two columns named 'text'"):
            read(data)
