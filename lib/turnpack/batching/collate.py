"""Rows of Examples to a Batch."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnpack.batching.bin_packing import offsets_of, ramps
from turnpack.batching.prefixes import branches_of, slots
from turnpack.batching.table import PlainExamples, common_fields, group_places
from turnpack.errors import require_count
from turnpack.fields import BATCH_KEYS, Fields, cut_extras
from turnpack.layout import as_trees
from turnpack.layout.media import extra_marks, media_batch
from turnpack.values import Batch, Example, ExampleArrays, Ints


class Geometry(NamedTuple):
    """How rows are laid out. Without a `width`, they are as wide as the longest."""

    width: int | None
    pad_id: int
    align: int
    share_prefixes: bool = False


def collate(rows: Sequence[Sequence[Example]], *, seq_len: int | None = None, pad_id: int = 0, align: int = 1) -> Batch:
    """Lays each row's examples end to end, shifting each on its own so that no target crosses a border.

    Args:
        rows: The examples of each row. A row may be empty.
        seq_len: The width; by default that of the longest row.
        pad_id: The token on padding.
        align: Each example starts at a multiple of this.

    >>> batch = collate([[Example([5, 6, 7], [0, 1, 1]), Example([8, 9], [0, 1])]], seq_len=6)
    >>> batch["targets"], batch["segment_ids"]
    (array([[6, 7, 0, 9, 0, 0]], dtype=int32), array([[1, 1, 1, 2, 2, 0]], dtype=int32))
    """
    require_count("align", align)
    if seq_len is not None:
        require_count("seq_len", seq_len)
    geometry = Geometry(None if seq_len is None else int(seq_len), pad_id, int(align))
    return lay_out([example for row in rows for example in row], list(map(len, rows)), geometry)


def lay_out(
    examples: Sequence[Example | ExampleArrays],
    counts: Sequence[int],
    geometry: Geometry,
    fields: Fields | None = None,
    source_ids: Ints | None = None,
) -> Batch:
    """`collate` for rows of `counts` examples. In trees they keep their numbers, and the first to reach a slot owns it.

    `fields` are those of the whole corpus, so that every batch has the same keys and dtypes, even one of empty rows.
    """
    fields, sizes = common_fields(examples) if fields is None else fields, np.array(counts, np.intp)
    rows = [range(start, stop) for start, stop in itertools.pairwise(itertools.accumulate(counts, initial=0))]
    per_example = {"segment_ids": ramps(sizes) + 1}
    per_example |= {} if source_ids is None else {"source_ids": source_ids}
    per_example |= _group_keys([examples[index] for index in row] for row in rows) if fields.grouped else {}
    if not geometry.share_prefixes:
        return _end_to_end(examples, sizes, geometry, fields, per_example)

    order, tails, depths = [], [], []
    for row in rows:
        own = [examples[index] for index in row]
        tree = branches_of(own, geometry.align)
        order += [row[index] for index, _ in tree]
        tails += [_tail(own[index], shared) for index, shared in tree]
        depths.append([shared for _, shared in tree])
    per_example = {name: values[order] for name, values in per_example.items()}
    return as_trees(_end_to_end(tails, sizes, geometry, fields, per_example), depths)


def _end_to_end(
    examples: Sequence[Example | ExampleArrays],
    counts: Ints,
    geometry: Geometry,
    fields: Fields,
    per_example: Mapping[str, Ints],
) -> Batch:
    """Rows of `counts` examples. Each array is made in one pass, so that an example costs little more than its copy."""
    tokens: Sequence[Any]
    weights: Sequence[Any]
    if isinstance(examples, PlainExamples):
        tokens, weights, examples = examples.tokens, examples.weights, []
    else:
        tokens = [np.ascontiguousarray(example.tokens, np.int32) for example in examples]
        weights = [np.ascontiguousarray(example.weights, np.float32) for example in examples]
    places = _Places(np.array(list(map(len, tokens)), np.intp), counts, geometry)
    inputs = places.gathered(tokens, np.int32(geometry.pad_id))
    # Counted from minus the width, padding stays below 0 until it is raised to that.
    positions = places.spread(-places.columns, np.int32(-places.width))
    positions += np.arange(places.width, dtype=np.int32)
    batch = {
        "tokens": places.in_rows(inputs[:-1]),
        "targets": places.shifted(inputs.copy()),
        "loss_weights": places.shifted(places.gathered(weights, np.float32(0))),
        "position_ids": np.maximum(positions, np.zeros(places.width, np.int32), out=positions),
    }
    for name, values in per_example.items():
        batch[name] = places.spread(values, np.array(BATCH_KEYS[name].padding, BATCH_KEYS[name].dtype))
    for name, extra in fields.extras.items():
        own = [np.asarray(example.extras[name], extra.dtype, order="C") for example in examples]
        zero = np.zeros(extra.shape[1:], extra.dtype)
        batch[name] = places.shifted(places.gathered(own, zero)) if extra.shape else places.spread(own, zero)

    placed = [
        (places.rows[index], places.columns[index], example.media.load(example))
        for index, example in enumerate(examples)
        if example.media and isinstance(example, Example)
    ]
    if not placed:
        return batch
    media = media_batch(placed, (len(counts), places.width))
    if clashes := sorted(media.keys() & fields.extras.keys()):
        raise ValueError(
            f"The extra {clashes[0]!r} has the name of one of the processor's arrays. Give it another name."
        )
    return batch | media | extra_marks(fields.extras, len(counts))


class _Places:
    """Where examples of some lengths lie, in rows of `counts` examples.

    Attributes:
        rows: The row of each example.
        columns: The column at which each begins.
    """

    def __init__(self, lengths: Ints, counts: Ints, geometry: Geometry) -> None:
        if not lengths.all():
            raise ValueError(f"Example {lengths.argmin()} has no tokens. Leave it out.")
        edges = offsets_of(slots(lengths, geometry.align))
        row_edges = edges[offsets_of(counts)]
        needed = row_edges[1:] - row_edges[:-1]
        widest = int(needed.max(initial=0))
        self.width = geometry.width or widest or geometry.align
        if widest > self.width:
            raise ValueError(
                f"Row {needed.argmax()} needs {widest} slots, more than seq_len={self.width}. "
                "Raise seq_len, or choose the rows with plan_packs."
            )
        self._count = len(counts)
        self.rows = np.arange(len(counts)).repeat(counts)
        self.columns = edges[:-1] - row_edges[self.rows]
        self._starts = self.rows * self.width + self.columns
        borders = np.zeros(2 * len(lengths) + 2, np.intp)
        borders[1:-1:2], borders[2::2], borders[-1] = self._starts, self._starts + lengths, len(counts) * self.width
        self._stretches = borders[1:] - borders[:-1]  # of padding, of an example, of padding, and so on

    def in_rows(self, flat: NDArray[Any]) -> NDArray[Any]:
        return flat.reshape(self._count, self.width, *flat.shape[1:])

    def spread(self, values: Any, padding: Any) -> NDArray[Any]:
        """One value for each example, on all its slots."""
        levels = np.full(len(self._stretches), padding)
        levels[1::2] = values
        return self.in_rows(levels.repeat(self._stretches))

    def gathered(self, buffers: Sequence[Any], padding: Any) -> NDArray[Any]:
        """The examples' buffers of `padding`'s type, flat through all rows, and then one more slot of padding."""
        gaps = self._stretches[::2].copy()
        gaps[-1] += 1
        filler, pieces = np.full((gaps.max(), *padding.shape), padding), list[Any]()
        for start, stop in itertools.pairwise([0, *gaps.nonzero()[0].tolist()]):
            pieces += [*buffers[start:stop], filler[: gaps[stop]]]
        return np.frombuffer(bytearray().join(pieces), padding.dtype).reshape(-1, *padding.shape)

    def shifted(self, gathered: NDArray[Any]) -> NDArray[Any]:
        """For each slot the next one's value within its example, and else padding. It writes to `gathered`."""
        gathered[self._starts] = gathered[-1]
        return self.in_rows(gathered[1:])


def _tail(example: Example | ExampleArrays, shared: int) -> Example | ExampleArrays:
    """The example without its first `shared` tokens."""
    if not shared:
        return example
    extras = cut_extras(example.extras, shared, len(example))
    return ExampleArrays(example.tokens[shared:], example.weights[shared:], extras, example.preference)


def _group_keys(rows: Iterable[Sequence[Example | ExampleArrays]]) -> dict[str, Ints]:
    """`group_ids` and `preferred`, with one value for each example. A row must hold whole groups."""
    ids, preferred = [], []
    for row in rows:
        ids += np.cumsum(group_places(row) == 0).tolist()
        preferred += [example.preference.preferred for example in row if example.preference]
    return {"group_ids": np.array(ids, np.int32), "preferred": np.array(preferred, np.int32)}
