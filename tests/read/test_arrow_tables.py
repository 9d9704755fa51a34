import datetime
import json
import random

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.formats.samples import QA, TOOL_ROWS, A, U
from turnpack import DataError, Normalize, source


def parquet(rows, folder):
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    return folder / "rows.parquet"


def saved(rows, folder):
    datasets.Dataset.from_list(rows).save_to_disk(folder / "saved")
    return folder / "saved"


HOLDERS = {
    "parquet": parquet,
    "saved": saved,
    "dataset": lambda rows, _: datasets.Dataset.from_list(rows),
    "numpy format": lambda rows, _: datasets.Dataset.from_list(rows).with_format("numpy"),
    "transform": lambda rows, _: datasets.Dataset.from_list(rows).with_transform(dict),
    "dict": lambda rows, _: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    "iterable": lambda rows, _: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "mapped iterable": lambda rows, _: datasets.Dataset.from_list(rows).to_iterable_dataset().map(dict),
    "generated": lambda rows, _: datasets.IterableDataset.from_generator(lambda: iter(rows)),
    "frame": lambda rows, _: pd.DataFrame(rows),
    "frame from parquet": lambda rows, folder: pd.read_parquet(parquet(rows, folder)),
    "list": lambda rows, _: rows,
    "generator": lambda rows, _: iter(rows),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_tools_keep_their_own_parameters_and_an_intended_null(read, tmp_path, holder):
    assert list(map(Normalize(), read(HOLDERS[holder](TOOL_ROWS, tmp_path)))) == TOOL_ROWS


@pytest.mark.parametrize("holder", HOLDERS)
def test_rows_of_several_shapes_can_share_a_table(read, tmp_path, holder):
    rows = [{"messages": [U, A]}, QA[0], {"text": "Once."}]
    padded = [dict.fromkeys(["messages", "question", "answer", "text", "system"]) | row for row in rows]
    for row, got in zip(rows, read(HOLDERS[holder](padded, tmp_path)), strict=True):
        assert {name: cell for name, cell in Normalize()(got).items() if cell is not None} == Normalize()(row)


def test_a_selection_and_its_order_are_kept(read):
    assert read(datasets.Dataset.from_list(QA).select([3, 0])) == [QA[3], QA[0]]


def test_many_rows_come_once_each_in_order(read, tmp_path):
    rows = [{"text": str(number)} for number in range(2100)]
    assert read(parquet(rows, tmp_path)) == read(datasets.Dataset.from_list(rows)) == read(rows) == rows


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this datasets has no Json feature")
def test_the_json_feature_gives_values_exactly_as_written(read):
    rows = [{"a": [{"x": 1, "y": None}]}, {"a": [{"x": 1.5}, "text", "007"]}]
    data = datasets.Dataset.from_list(rows, datasets.Features(a=datasets.List(datasets.Json())))
    assert json.dumps(read(data)) == json.dumps(read(data.to_iterable_dataset())) == json.dumps(rows)


def test_a_map_becomes_an_object(read, tmp_path):
    pq.write_table(pa.table({"a": pa.array([{"x": 1}], pa.map_(pa.string(), pa.int8()))}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [{"a": {"x": 1}}]


def test_the_time_of_a_message_becomes_text(read, tmp_path):
    (row,) = read(parquet([{"conversation": [U, A | {"timestamp": datetime.datetime(2024, 1, 2)}]}], tmp_path))
    assert Normalize()(row) == {"messages": [U, A | {"timestamp": "2024-01-02T00:00:00"}]}


def test_an_object_with_two_keys_of_one_name_is_refused(tmp_path):
    column = pa.StructArray.from_arrays([pa.array([1]), pa.array([2])], ["a", "a"])
    with pa.ipc.new_file(tmp_path / "rows.arrow", pa.schema({"column": column.type})) as writer:
        writer.write_table(pa.table({"column": column}))
    with pytest.raises(DataError, match="duplicate field names"):
        source(tmp_path / "rows.arrow")[0]


def drawn_type(rng, depth):
    """An Arrow type, and a function that draws a value of it. Values may be null at any depth."""
    kind = rng.choice(["struct", "struct", "list", "large list", "pair", "map", "leaf"] if depth else ["leaf"])
    if kind == "leaf":
        type_, value = rng.choice([(pa.string(), "é"), (pa.int64(), 7), (pa.null(), None)])
        return type_, lambda: rng.choice([value, value, None])
    (first, one), (second, other) = drawn_type(rng, depth - 1), drawn_type(rng, depth - 1)
    type_, draw = {
        "struct": (pa.struct({"a": first, "b": second}), lambda: {"a": one(), "b": other()}),
        "list": (pa.list_(first), lambda: [one() for _ in range(rng.randrange(3))]),
        "large list": (pa.large_list(first), lambda: [one() for _ in range(rng.randrange(3))]),
        "pair": (pa.list_(first, 2), lambda: [one(), one()]),
        "map": (pa.map_(pa.string(), first), lambda: [("key", one())]),
    }[kind]
    return type_, lambda: draw() if rng.random() < 0.85 else None


def written(value, type_):
    """What Arrow's own conversion gives, without the nulls that it adds to objects."""
    if value is None or not pa.types.is_nested(type_):
        return value
    if pa.types.is_struct(type_):
        kept = [field for field in type_ if value[field.name] is not None or pa.types.is_null(field.type)]
        return {field.name: written(value[field.name], field.type) for field in kept}
    if pa.types.is_map(type_):
        return {key: written(inner, type_.item_type) for key, inner in value}
    return [written(item, type_.value_type) for item in value]


def test_nested_cells_are_those_that_were_written_both_together_and_one_at_a_time(tmp_path):
    rng = random.Random(0)
    for number in range(60):
        type_, draw = drawn_type(rng, 4)
        chunks = [pa.array([draw() for _ in range(6)], type_) for _ in range(2)]
        table = pa.table({"column": pa.chunked_array(chunks)}).slice(rng.randrange(8), 4)
        with pa.ipc.new_stream(path := tmp_path / f"{number}.arrow", table.schema) as writer:
            writer.write_table(table.combine_chunks() if rng.random() < 0.5 else table)
        rows, wanted = source(path), [written(cell, type_) for cell in table["column"].to_pylist()]
        for found in rows.to_iter_dataset(), map(rows.__getitem__, range(4)):
            assert repr([row["column"] for row in found]) == repr(wanted)


def test_a_cell_that_python_cannot_hold_spoils_only_its_own_row(read, tmp_path):
    pq.write_table(pa.table({"day": pa.array([2**30, None], pa.date32())}), tmp_path / "rows.parquet")
    error, row = read(tmp_path / "rows.parquet")
    assert ("cannot convert" in str(error), row) == (True, {"day": None})


def test_streams_that_were_appended_to_one_file_are_all_read(tmp_path):
    for text in "a", "b":
        table = pa.table({"text": [text]})
        with open(tmp_path / "rows.arrow", "ab") as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
    assert list(source(tmp_path / "rows.arrow")) == [{"text": "a"}, {"text": "b"}]
