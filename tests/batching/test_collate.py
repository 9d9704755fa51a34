import numpy as np
import pytest

from turnpack import Example, collate, micro_batches


def test_the_targets_are_the_answer_and_its_stop_token():
    batch = collate([[Example([11, 12, 13, 21, 22, 2], [0, 0, 0, 1, 1, 1])]])
    trained = batch["loss_weights"] > 0
    assert (batch["tokens"][trained].tolist(), batch["targets"][trained].tolist()) == ([13, 21, 22], [21, 22, 2])


def test_the_stop_token_is_trained_where_it_is_also_the_pad():
    batch = collate([[Example([7, 8, 2], [0, 1, 1])]], seq_len=6, pad_id=2)
    assert batch["targets"].tolist() == [[8, 2, 2, 2, 2, 2]]
    assert batch["loss_weights"].tolist() == [[1, 1, 0, 0, 0, 0]]
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 0, 0, 0]]


def test_no_position_or_target_crosses_a_border():
    batch = collate([[Example([5, 6, 7], [1, 1, 1]), Example([8, 9], [1, 1])]], seq_len=8)
    assert {name: (array.dtype.name, array[0].tolist()) for name, array in batch.items()} == {
        "tokens": ("int32", [5, 6, 7, 8, 9, 0, 0, 0]),
        "targets": ("int32", [6, 7, 0, 9, 0, 0, 0, 0]),
        "loss_weights": ("float32", [1, 1, 0, 1, 0, 0, 0, 0]),
        "position_ids": ("int32", [0, 1, 2, 0, 1, 0, 0, 0]),
        "segment_ids": ("int32", [1, 1, 1, 2, 2, 0, 0, 0]),
    }


def test_alignment_pads_are_padding_and_count_toward_the_width():
    row = [Example(range(5), [1] * 5), Example(range(3), [1] * 3)]
    assert collate([row], align=4)["segment_ids"].tolist() == [[1, 1, 1, 1, 1, 0, 0, 0, 2, 2, 2, 0]]
    with pytest.raises(ValueError, match="needs 12 slots"):
        collate([row], seq_len=8, align=4)


def test_empty_rows_are_never_zero_wide():
    assert collate([[], []], align=4)["tokens"].shape == (2, 4)


def test_micro_batches_are_the_rows_in_order():
    batch = collate([[Example([row, 1], [0, 1])] for row in range(6)])
    pieces = micro_batches(batch, 2)
    np.testing.assert_equal({name: np.concatenate([piece[name] for piece in pieces]) for name in batch}, batch)
    with pytest.raises(ValueError, match="6 rows cannot be cut into pieces of 4"):
        micro_batches(batch, 4)
