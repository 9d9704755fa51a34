"""Whatever the user calls their data, as numbered blocks of rows."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import fsspec

from turnpack.errors import DataError
from turnpack.rows.blocks import Block, object_blocks
from turnpack.rows.files import File, find_files, is_hub_name
from turnpack.rows.makers import Maker, default_data
from turnpack.rows.shapes import COLUMNS
from turnpack.rows.tables import dataset_blocks, frame_rows, without_nulls

DROPPED_BY_USER = "dropped by a step"


@dataclass(frozen=True)
class Reader:
    """Opened data.

    Attributes:
        read: Gives the blocks. Its argument asks for blocks that refer to their files, where they can.
        stamp: Changes whenever the rows may have; `None` if only reading them can tell.
    """

    read: Callable[[bool], Iterable[Block]]
    stamp: str | None = None

    def blocks(self, *, lazy: bool = False) -> Iterator[Block]:
        first = 0
        for block in self.read(lazy):
            yield dataclasses.replace(block, first=first)
            first += len(block)


def open_rows(
    data: Any,
    *,
    split: str | None = None,
    config: str | None = None,
    revision: str | None = None,
    maker: str | Maker | None = None,
    columns: Mapping[str, str] | None = None,
) -> Reader:
    if data is None:
        data, default_config, default_split = default_data(maker)
        config, split = config or default_config, split or default_split
    expected = {name.lower() for pair in (columns or {}).items() for name in pair} | COLUMNS

    if isinstance(data, str | os.PathLike):
        location = os.fspath(data)
        if config or revision or (isinstance(data, str) and is_hub_name(location)):
            return _open_dataset(_from_hub(location, config, revision, split), split=None)
        if _was_saved_to_disk(location):
            import datasets

            return _open_dataset(datasets.load_from_disk(location), split)
        return _open_files(find_files(location, split), expected)
    if config or revision:
        raise ValueError("config= and revision= choose among Hub data, so `data` must be a Hub name.")
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        return _open_files([file for item in data for file in find_files(os.fspath(item), split)], expected)
    if is_instance(data, "datasets", "Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"):
        return _open_dataset(data, split)
    if split not in (None, "train"):
        raise ValueError(f"split={split!r} was given, but a {type(data).__name__} has no splits.")
    if is_instance(data, "pandas", "DataFrame"):
        return Reader(lambda _: object_blocks(frame_rows(data)))
    if is_instance(data, "grain", "MapDataset"):  # by index, as Grain's iterator passes over dropped rows
        return Reader(lambda _: object_blocks(_elements(data)))
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise TypeError(
            f"Cannot read rows from a {type(data).__name__}. Give a path, a glob, a Hub name, a Dataset, "
            "a DataFrame or a list of rows."
        )
    return Reader(lambda _: object_blocks(data))


def is_instance(data: object, module: str, *kinds: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(data, tuple(getattr(loaded, kind) for kind in kinds))


def _elements(chain: Any) -> Iterator[Any]:
    for index in range(len(chain)):
        try:
            row = chain[index]
        except DataError as error:
            row = error
        yield DataError("The chain dropped this row.", reason=DROPPED_BY_USER) if row is None else row


def _open_files(files: list[File], expected: Collection[str]) -> Reader:
    stamp = "\n".join(file.stamp() for file in files)
    return Reader(lambda lazy: (block for file in files for block in file.blocks(expected, lazy)), stamp)


def _was_saved_to_disk(location: str) -> bool:
    fs, path = fsspec.url_to_fs(location)
    return fs.isdir(path) and any(fs.isfile(f"{path}/{name}") for name in ("state.json", "dataset_dict.json"))


def _from_hub(name: str, config: str | None, revision: str | None, split: str | None) -> Any:
    import datasets

    try:
        return datasets.load_dataset(name, config, revision=revision, split=split)
    except (OSError, ValueError) as error:
        raise DataError(
            f"{name} is no local file, and loading it as a Hub data set failed: {error} "
            "Check the name, config= and split=.",
            reason="no such data set",
        ) from error


def _open_dataset(data: Any, split: str | None) -> Reader:
    if isinstance(data, dict):
        name = split or (next(iter(data)) if len(data) == 1 else "train")
        if name not in data:
            found = ", ".join(map(repr, data))
            raise DataError(f"There is no split {name!r}. Set split= to one of {found}.", reason="no such split")
        data = data[name]
    elif split not in (None, "train", str(data.split)):
        raise ValueError(f"split={split!r} was given, but this Dataset is a single split already.")
    if is_instance(data, "datasets", "IterableDataset"):
        return Reader(lambda _: object_blocks(map(without_nulls, data.with_format(None))))
    local = fsspec.filesystem("file")
    stamps = [File(local, entry["filename"], "").stamp() for entry in data.cache_files]
    known = stamps and data.format["type"] != "custom"
    stamp = "\n".join([data._fingerprint, *stamps]) if known else None
    return Reader(functools.partial(dataset_blocks, data), stamp)
