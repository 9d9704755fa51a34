import collections

import numpy as np
import pytest

from turnpack.batching.plan.draws import permuted


@pytest.mark.parametrize("size", [1, 2, 3, 64, 65, 1000])
def test_a_shuffle_loses_no_index(size):
    assert sorted(permuted(np.arange(size), np.full(size, size), np.full(size, 7), "salt")) == list(range(size))


def test_every_order_of_three_is_about_as_likely():
    orders = permuted(np.tile([0, 1, 2], 6000), np.full(18_000, 3), np.repeat(np.arange(6000), 3), "salt")
    counts = collections.Counter(map(tuple, orders.reshape(-1, 3).tolist()))
    assert len(counts) == 6
    assert all(880 < count < 1120 for count in counts.values())
