"""A streamed source stays a stream when it is sharded and repeated."""

import itertools
import pickle

import datasets
import grain
import pytest

from turnpack import Example, pack, source

ORDERS = {
    "shard": lambda rows: rows[1::3],
    "repeat": lambda rows: rows.repeat(3),
    "shard, repeat": lambda rows: rows[2::4].repeat(),
    "repeat, shard": lambda rows: rows.repeat(3)[1::4],
    "shards around a map": lambda rows: rows[1:].map(dict)[::2].repeat(2).map(dict)[1::3],
    "two repeats": lambda rows: rows[::2].repeat(2).repeat(2),
    "head, repeat": lambda rows: rows[:30].repeat(),
    "from the end": lambda rows: rows[-3:],
    "past the end": lambda rows: rows[5000:],
}


def numbered(count):
    return datasets.IterableDatasetDict(train=datasets.Dataset.from_dict({"n": range(count)}).to_iterable_dataset())


def head(rows):
    return [row["n"] for row in itertools.islice(rows, 1000)]


@pytest.mark.parametrize("count", [23, 301])
@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_a_stream_has_grains_order_and_resumes(order, count):
    theirs = order(grain.MapDataset.source([{"n": n} for n in range(count)]))
    expected = head(theirs.to_iter_dataset(grain.ReadOptions(0, 0)))
    ours = order(source(numbered(count)))
    assert head(pickle.loads(pickle.dumps(ours))) == expected
    for index in len(expected) // 3, len(expected) * 3 // 4:
        resumed = iter(ours)
        resumed.set_state({"next_index": index})
        assert head(resumed)[: len(expected) - index] == expected[index:]
    assert len(ours) == len(theirs)
    assert [ours[index]["n"] for index in range(len(expected))] == expected


def test_a_ranks_part_of_an_endless_stream_is_packed_as_it_comes():
    def endless():
        yield from ({"n": n} for n in range(5000))
        raise AssertionError("The stream is being read whole.")

    rows = source(datasets.IterableDataset.from_generator(endless))
    examples = rows.map(lambda row: Example([row["n"]] * 2, [0, 1]))[1::4].repeat()
    assert next(iter(pack(examples, seq_len=6, window=8)))["tokens"].tolist() == [1, 1, 5, 5, 9, 9]
