import numpy as np
import pytest

from turnpack.batching.plan.order import shuffled


def epoch(size, seed=0, number=0):
    return [shuffled(number * size + index, size, seed) for index in range(size)]


@pytest.mark.parametrize("size", [1, 2, 3, 1024, 1025, 65_536, 65_537, 262_145])
def test_an_epoch_holds_everything_once(size):
    assert sorted(epoch(size)) == list(range(size))


@pytest.mark.parametrize("size", [100, 2000])
def test_no_seed_replays_another_seeds_epoch(size):
    orders = {tuple(epoch(size, seed, number)) for seed in (42, 43, 2**40) for number in (0, 1, 2)}
    assert len(orders) == 9


@pytest.mark.parametrize("size", [1000, 20_000])
def test_neighbours_are_unrelated(size):
    order = np.array(epoch(size))
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 4 / size**0.5
    assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 4 / size**0.5


def test_the_order_is_the_same_in_every_release():
    orders = {
        size: [shuffled(place, size, 7) for place in (0, 1, 2, size, 10**12)] for size in (10, 5000, 65_537, 10**9)
    }
    assert orders == {
        10: [0, 4, 9, 0, 0],
        5000: [3565, 4287, 2877, 3284, 3742],
        65537: [15179, 57645, 54352, 41573, 23519],
        1000000000: [11449391, 27984484, 468537123, 175778672, 31740287],
    }
