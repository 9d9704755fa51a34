"""A shard as an Arrow stream of one record batch. docs/storage.md describes the columns."""

import datetime
import functools
import json
import numbers
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from turnpack.batching.pictures import is_replaced
from turnpack.corpus.report import Report, from_stored, to_stored
from turnpack.corpus.shard import Details, Shard
from turnpack.errors import DataError
from turnpack.rows.readers.file_signatures import content_digest, stat_signature
from turnpack.values import Example, Image, Pixels

_PLACE = ("width", "height", "start", "stop")
_IMAGE = pa.struct(
    {"path": pa.string(), "data": pa.large_binary(), **dict.fromkeys(_PLACE, pa.int32()), "checksum": pa.string()}
)
_RECENT_NS = 60 * 10**9


@dataclass(frozen=True)
class ShardFile:
    """A shard's entry in the manifest. The file's name ends in the checksum of its bytes.

    Attributes:
        index: A checksum of the columns that have one number an example.
        images: A checksum of the sizes and times of the image files that it refers to, if any.
    """

    name: str
    size: int
    examples: int
    index: str
    images: str | None


def write_shard(shard: Shard, report: Report, folder: Path, stem: str) -> ShardFile:
    rows, files, lines, columns, images = zip(*shard.details, strict=True) if len(shard) else [()] * 5
    batch = pa.record_batch({
        "tokens": _lists(shard.offsets, shard.tokens),
        "weights": _lists(shard.offsets, shard.weights),
        "turn_ends": _lists(shard.end_offsets, shard.ends),
        "trained": shard.trained,
        "weight_sum": shard.weight_sums,
        "row_key": shard.row_keys,
        "checksum": shard.checksums,
        "row": pa.array(rows, pa.int64()),
        "file": pa.array(files, pa.string()),
        "line": pa.array(lines, pa.int64()),
        "columns": pa.array([_json(cells) for cells in columns], pa.large_string()),
        "images": pa.array([[_stored(image) for image in own] for own in images], pa.list_(_IMAGE)),
    })  # fmt: skip
    stamp = _image_stamp(shard)
    schema = batch.schema.with_metadata({"turnpack": json.dumps({"report": to_stored(report), "images": stamp})})
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), schema) as writer:
        writer.write_batch(batch)
    data = sink.getvalue()
    name = f"{stem}-{xxhash.xxh3_64_hexdigest(data)}.arrow"
    write_whole(folder / name, data, stem)
    return ShardFile(name, data.size, len(shard), _index_digest(shard), stamp)


def write_whole(path: Path, data: Any, stem: str) -> None:
    """The file appears under its name only once all of it is on disk."""
    partial = path.with_name(f"{stem}-{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def finished_shard(path: Path) -> tuple[ShardFile, Report] | None:
    """What an earlier call wrote here, if it is whole and its images are as they were."""
    if not is_intact(path):
        return None
    batch = _mapped(path)
    shard, noted = _as_shard(batch), json.loads(batch.schema.metadata[b"turnpack"])
    if not has_same_images(shard, noted["images"], path):
        return None
    entry = ShardFile(path.name, path.stat().st_size, len(shard), _index_digest(shard), noted["images"])
    return entry, from_stored(noted["report"])


def is_intact(path: Path) -> bool:
    return path.stem.endswith(content_digest(path))


def damaged(path: Path, how: str = "its bytes have changed") -> DataError:
    text = f"The shard {path} is damaged: {how}. Copy it again, or delete it and call prepare again."
    return DataError(text, reason="damaged shard")


@dataclass(frozen=True)
class Mapped:
    """Gives a shard on disk. It pickles as a path, so that workers share the mapped pages."""

    path: Path
    entry: ShardFile
    pixels: Callable[[Example], Pixels] | None

    def __call__(self) -> Shard:
        return self._shard

    def __reduce__(self) -> tuple[Any, ...]:
        return Mapped, (self.path, self.entry, self.pixels)

    @functools.cached_property
    def _shard(self) -> Shard:
        try:
            shard = _as_shard(_mapped(self.path), pixels=self.pixels, damaged=functools.partial(damaged, self.path))
        except (pa.ArrowException, OSError, KeyError, ValueError, StopIteration) as error:
            raise damaged(self.path, f"it cannot be read ({error})") from None
        if _index_digest(shard) != self.entry.index:
            raise damaged(self.path)
        return shard


def has_same_images(shard: Shard, stamp: str | None, path: Path) -> bool:
    """Whether the image files are as they were when the shard was written to `path`.

    A file that was new then may have been written again within a tick of the clock, so its bytes are compared too.
    """
    if _image_stamp(shard) != stamp:
        return False
    recent = path.stat().st_mtime_ns - _RECENT_NS
    files = _image_files(shard).items()
    return not any(
        os.path.exists(name) and os.stat(name).st_ctime_ns > recent and is_replaced(image) for name, image in files
    )


def _image_stamp(shard: Shard) -> str | None:
    if not shard.pictured:
        return None
    marks = [stat_signature(os.stat(name)) if os.path.exists(name) else None for name in sorted(_image_files(shard))]
    return xxhash.xxh3_64_hexdigest(repr(marks).encode())


def _image_files(shard: Shard) -> dict[str, Image]:
    images = (image for entry in shard.details for image in entry.images) if shard.pictured else ()
    return {image.picture: image for image in images if isinstance(image.picture, str)}


def _index_digest(shard: Shard) -> str:
    digest = xxhash.xxh3_64()
    for column in shard.offsets, shard.trained, shard.weight_sums, shard.row_keys, shard.checksums:
        digest.update(column.tobytes())
    return digest.hexdigest()


def _mapped(path: Path) -> Any:
    with pa.memory_map(str(path)) as file:  # the batch keeps the mapping alive, and no descriptor stays open
        batch = pa.ipc.open_stream(file).read_next_batch()
    batch.validate()
    return batch


def _as_shard(batch: Any, **more: Any) -> Shard:
    def flat(array: Any, dtype: type) -> Any:  # `to_numpy` would import pandas
        return np.frombuffer(array.buffers()[1] or b"", dtype, len(array))

    def offsets(name: str) -> Any:
        return flat(batch[name].offsets, np.int64) if len(batch) else np.zeros(1, np.int64)

    return Shard(
        tokens=flat(batch["tokens"].values, np.int32),
        weights=flat(batch["weights"].values, np.float32),
        offsets=offsets("tokens"),
        ends=flat(batch["turn_ends"].values, np.int32),
        end_offsets=offsets("turn_ends"),
        trained=flat(batch["trained"], np.int32),
        weight_sums=flat(batch["weight_sum"], np.float64),
        row_keys=flat(batch["row_key"], np.uint64),
        checksums=flat(batch["checksum"], np.uint64),
        details=_StoredDetails(batch),
        pictured=len(batch["images"].values) > 0,
        **more,
    )


@dataclass(frozen=True)
class _StoredDetails(Sequence[Details]):
    batch: Any

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, index: Any) -> Any:
        row, file, line, columns, images = (self.batch[name][index].as_py() for name in Details._fields)
        placed = tuple(
            Image(image["path"] or image["data"], *map(image.get, (*_PLACE, "checksum"))) for image in images
        )
        return Details(row, file, line, json.loads(columns), placed)


def _lists(offsets: Any, values: Any) -> Any:
    return pa.LargeListArray.from_arrays(offsets, values)


def _stored(image: Image) -> dict[str, Any]:
    picture = {"path" if isinstance(image.picture, str) else "data": image.picture}
    return picture | {name: getattr(image, name) for name in (*_PLACE, "checksum")}


def _json(cells: Mapping[str, Any]) -> str:
    return json.dumps(cells, default=_plain, skipkeys=True) if cells else "{}"


def _plain(value: Any) -> Any:
    """Arrays and tensors are kept as their values, dates and odd numbers as text, all else as its type's name."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    has_text = isinstance(value, datetime.date | datetime.time | datetime.timedelta | numbers.Number | uuid.UUID | Path)
    return str(value) if has_text else f"<{type(value).__name__}>"
