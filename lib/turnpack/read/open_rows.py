"""Whatever the user calls their data, as numbered blocks of rows."""

import functools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from turnpack.errors import DROPPED_BY_USER, DataError, explain
from turnpack.formats.makers import copied, with_defaults
from turnpack.formats.ordinary import COLUMNS
from turnpack.options import Maker
from turnpack.read import hub
from turnpack.read.files import UTF_8, File, Settings, encoding_name, file_blocks
from turnpack.read.find_files import find_files
from turnpack.read.group_by import grouped, key_names
from turnpack.read.names import ALL, is_url
from turnpack.read.row_blocks import Reader, as_instructed, joined, object_blocks, with_progress
from turnpack.stores import files as stores
from turnpack.stores.file_signatures import files_signature
from turnpack.stores.urls import without_secrets
from turnpack.values import element_of


def _open_files(files: Sequence[File], settings: Settings) -> Reader:
    def sign() -> str | None:
        local = files_signature(file.path for file in files if file.is_local)
        remote = {file.path: file.fs for file in files if not file.is_local}
        versions = [stores.version_of(fs, path) for path, fs in remote.items()]
        names = [(file.name, file.sheets) for file in files]
        how = [settings.encoding, settings.separator, settings.csv_options]
        return None if local is None or None in versions else repr([local, versions, names, how])

    return Reader(functools.partial(file_blocks, files, settings), sign)


def open_rows(
    data: Any,
    *,
    split: Any = None,
    config: str | None = None,
    revision: str | None = None,
    maker: str | Maker | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str = UTF_8,
    group_by: str | Sequence[str] | None = None,
) -> Reader:
    """The arguments are `source`'s. No row is read yet.

    With `group_by`, the rows come with their `columns` renamed already.
    """
    data, config, split = with_defaults(maker, data, config, _split_text(split))
    keys = () if group_by is None else key_names(group_by)
    named = [*keys, *(name for pair in (columns or {}).items() for name in pair)]
    settings = Settings({name.lower() for name in named} | COLUMNS, encoding_name(encoding))
    if not keys:
        return _open(data, split, config, revision, settings)

    def open_split(name: str | None) -> Reader:  # a slice takes whole groups
        rows = _open(data, name, config, revision, settings)
        return grouped(rows, keys, columns or {}, choose_shape=maker is None)

    return as_instructed(split, open_split)


def _open(data: Any, split: str | None, config: str | None, revision: str | None, settings: Settings) -> Reader:
    if isinstance(data, str | os.PathLike):
        location = os.path.expanduser(data)
        if hub.was_saved_to_disk(location) and not (config or revision):
            return _open_datasets(hub.load_saved(location), split)
        if (config or revision) and (os.path.isfile(location) or (is_url(location) and location[:5] != "hf://")):
            shown = without_secrets(location)
            raise ValueError(
                explain("{config=} and {revision=} choose among Hub data, but {} is a file. Leave them out.", shown)
            )
        if config or revision or hub.is_repository(data):
            repository = hub.Repository(location, config, revision, settings)
            return as_instructed(split, functools.partial(_open_repository, repository))
        return as_instructed(split, lambda name: _open_files(find_files([location], name), settings))
    if config or revision:
        raise ValueError(explain("{config=} and {revision=} choose among Hub data, so `data` must be a Hub name."))
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        return as_instructed(split, lambda name: _open_files(find_files(list(map(os.fspath, data)), name), settings))
    if is_instance(data, "datasets", "Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"):
        return _open_datasets(data, split)
    if split not in (None, "train", ALL):
        raise ValueError(
            explain("{split} was given, but a {} has no splits. Leave it out.", type(data).__name__, split=split)
        )
    return _open_objects(data)


def is_instance(data: object, module: str, *kinds: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(data, tuple(getattr(loaded, kind) for kind in kinds))


def _split_text(split: Any) -> str | None:
    if split is None or isinstance(split, str) or is_instance(split, "datasets", "NamedSplit", "ReadInstruction"):
        return None if split is None else str(split)
    raise TypeError(
        explain("{split=} is a {}. Give a name, or several as in 'train+validation'.", type(split).__name__)
    )


def _open_objects(data: Any) -> Reader:
    if is_instance(data, "pandas", "DataFrame"):
        from turnpack.read.arrow_tables import frame_rows

        return Reader(lambda _: with_progress(object_blocks(frame_rows(data)), len(data)))
    if isinstance(data, list | tuple):
        return Reader(lambda _: with_progress(object_blocks(data), len(data)))
    if is_instance(data, "grain", "MapDataset"):  # by index, as Grain's iterator passes over dropped rows
        return Reader(lambda _: with_progress(object_blocks(map(copied, _elements(data))), len(data)))
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise TypeError(
            f"Cannot read rows from a {type(data).__name__}. Give a path, a glob, a Hub name, a Dataset, "
            "a DataFrame or a list of rows."
        )
    return Reader(lambda _: object_blocks(map(copied, data)))  # a generator may change one dict and yield it again


def _elements(chain: Any) -> Iterator[Any]:
    for index in range(len(chain)):
        try:
            row = element_of(chain, index)
        except DataError as error:
            row = error
        yield DataError("The chain dropped this row.", reason=DROPPED_BY_USER) if row is None else row


def _open_repository(repository: hub.Repository, split: str | None) -> Reader:
    names = hub.choose_splits(repository.splits(), split)
    if split is None:
        repository.refuse_held_out(*names)
    return joined([
        _open_files(*found) if (found := repository.files(name)) else _open_dataset(repository.dataset(name))
        for name in names
    ])  # fmt: skip


def _open_datasets(data: Any, split: str | None) -> Reader:
    if not isinstance(data, dict):
        if split not in (None, "train", ALL, str(data.split)):
            raise ValueError(
                explain("{split} was given, but this Dataset is a single split already. Leave it out.", split=split)
            )
        return _open_dataset(data)
    if "[" in (split or "") and is_instance(data, "datasets", "IterableDatasetDict"):
        raise ValueError(
            explain("{split} needs the number of rows, which a stream does not know. Use its `take`.", split=split)
        )
    return as_instructed(
        split, lambda name: joined([_open_dataset(data[one]) for one in hub.choose_splits(data, name)])
    )


def _open_dataset(data: Any) -> Reader:
    from datasets.fingerprint import Hasher

    from turnpack.read.arrow_tables import dataset_blocks, iterable_blocks

    if is_instance(data, "datasets", "IterableDataset"):
        return Reader(functools.partial(iterable_blocks, data))  # which pickles, as a stream is not read ahead

    def sign() -> str | None:
        """A Dataset that is mapped from files pickles as their names and what was done to their rows."""
        if not data.cache_files or data.format["type"] == "custom":
            return None
        files = files_signature(entry["filename"] for entry in data.cache_files)
        return files and f"{files} {Hasher.hash(data)}"

    return Reader(lambda lazy: with_progress(dataset_blocks(data, lazy), len(data)), sign)
