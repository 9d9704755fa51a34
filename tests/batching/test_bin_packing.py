import numpy as np
import pytest

from turnpack import DataError, alignment, plan_packs


def best_fit_decreasing(lengths, room):
    """The loads of the packs, one example at a time."""
    loads = []
    for length in sorted(lengths, reverse=True):
        fitting = [pack for pack, load in enumerate(loads) if load + length <= room]
        if fitting:
            loads[max(fitting, key=loads.__getitem__)] += length
        else:
            loads.append(length)
    return sorted(loads)


@pytest.mark.parametrize("seed", range(40))
def test_packs_are_those_of_best_fit_decreasing(seed):
    rng = np.random.default_rng(seed)
    room = int(rng.choice([1, 7, 64, 255, 256, 65_536]))
    lengths = rng.integers(1, rng.integers(1, room + 1) + 1, rng.integers(1, 300))
    packs = plan_packs(lengths, room)
    assert sorted(np.concatenate(list(packs))) == list(range(len(lengths)))
    assert sorted(lengths[pack].sum() for pack in packs) == best_fit_decreasing(lengths.tolist(), room)


@pytest.mark.parametrize("seed", range(10))
def test_alignment_the_segment_limit_and_copies_are_respected(seed):
    rng = np.random.default_rng(seed)
    identities = rng.integers(0, 40, 200)
    lengths = rng.integers(1, 30, 40)[identities].astype(np.uint8)
    packs = plan_packs(lengths, 320, align=8, max_segments=11, identities=identities)
    assert sorted(np.concatenate(list(packs))) == list(range(200))
    for pack in packs:
        assert (np.ceil(lengths[pack] / 8) * 8).sum() <= 320
        assert len(set(identities[pack])) == len(pack) <= 11


def test_narrow_integers_do_not_overflow():
    assert [pack.tolist() for pack in plan_packs(np.array([200, 100, 250], np.uint8), 300)] == [[2], [0, 1]]


def test_the_plan_is_the_same_in_every_release():
    lengths = [(index * 37) % 23 + 1 for index in range(16)]
    assert [pack.tolist() for pack in plan_packs(lengths, 32)] == [
        [13, 12, 5],
        [8, 4],
        [3, 9],
        [11, 1],
        [6, 14, 10],
        [7, 2, 15, 0],
    ]


def test_no_lengths_give_no_packs():
    assert len(plan_packs([], 8)) == 0


def test_what_no_row_can_hold_is_refused():
    with pytest.raises(DataError, match="Example 1 has 14 tokens, more than seq_len=10"):
        plan_packs([3, 14], 10)
    with pytest.raises(ValueError, match="align=4 must divide seq_len=10"):
        plan_packs([3], 10, align=4)


@pytest.mark.parametrize(
    ("cp", "tp", "sp", "wanted"), [(1, 8, False, 1), (2, 1, False, 4), (1, 4, True, 4), (3, 4, True, 12)]
)
def test_alignment_lets_every_rank_have_equal_chunks(cp, tp, sp, wanted):
    assert alignment(context_parallel=cp, tensor_parallel=tp, sequence_parallel=sp) == wanted
