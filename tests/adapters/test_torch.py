import grain
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import turnpack
from tests.adapters.samples import examples, llama, many
from tests.support import images
from turnpack_adapters.hf import for_model
from turnpack_adapters.torch import Prefetcher, to_torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def run(**options):
    return turnpack.batches(many(), **{"seq_len": 16, "global_batch_size": 2, **options})


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_equal_the_batch_with_int64_ids_and_do_not_share_its_memory(device):
    batch = run()[0]
    tensors = to_torch(batch, device)
    for name, array in batch.items():
        assert tensors[name].dtype == (torch.float32 if name == "loss_weights" else torch.int64)
        assert tensors[name].device.type == device
        np.testing.assert_array_equal(tensors[name].cpu(), array)
        assert not np.shares_memory(tensors[name].cpu().numpy(), array)


def test_a_processors_float64_arrives_as_float32_which_every_device_has():
    seconds = to_torch(run()[0] | {"second_per_grid_ts": np.array([0.5])})["second_per_grid_ts"]
    assert_close(seconds, torch.tensor([0.5], dtype=torch.float32))


def test_image_arrays_arrive_as_the_processor_makes_them():
    processor, picture = images.processor("qwen2_vl"), images.drawing()
    example = turnpack.encode(images.image_row(picture), turnpack.ChatFormat(processor))
    tensors = to_torch(turnpack.collate([[example]]))
    expected = processor.image_processor([picture], return_tensors="pt")
    assert_close({name: tensors[name] for name in expected}, dict(expected))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_gives_the_same_batches_in_the_same_order(workers):
    batches = run(rank=1, world_size=2)
    expected = list(map(to_torch, batches))
    assert_close(list(DataLoader(batches, batch_size=None, collate_fn=to_torch, num_workers=workers)), expected)
    assert_close(list(map(to_torch, DataLoader(batches, batch_size=None, num_workers=workers))), expected)


def test_total_weight_gives_the_mean_over_tokens_not_over_micro_batches():
    some = [turnpack.Example([5] * 3, [1] * 3), turnpack.Example([6] * 7, [1] * 7)]
    batches = turnpack.batches(some, seq_len=8, global_batch_size=2, packing="none")
    pieces = map(to_torch, turnpack.micro_batches(batches[0], 1))
    sums = [(torch.where(piece["targets"] == 5, 4, 1) * piece["loss_weights"]).sum() for piece in pieces]
    assert sum(sums) / batches.total_weight(0) == 1.75


def test_uneven_ranks_take_the_same_number_of_steps_and_lose_nothing():
    some = [turnpack.Example([5] * n, [1] * n) for n in (7, 2, 7, 2, 7, 2)]
    ranks = [turnpack.batches(some, seq_len=8, global_batch_size=6, rank=rank, world_size=2) for rank in (0, 1)]
    weights = [[float(to_torch(batch)["loss_weights"].sum()) for batch in batches] for batches in ranks]
    assert np.sum(weights, axis=0).tolist() == [ranks[0].total_weight(0)] == [3 * 6 + 3 * 1]


@pytest.mark.parametrize("device", DEVICES)
def test_the_prefetchers_state_counts_only_the_batches_handed_out(device):
    expected = [to_torch(batch, device) for batch in run()]
    prefetcher, plain = Prefetcher(run().iterate(), device), run().iterate()
    for step, batch in enumerate(expected):
        assert (prefetcher.step, prefetcher.get_state()) == (step, plain.get_state())
        assert_close(list(Prefetcher(run().iterate(prefetcher.get_state()), device)), expected[step:])
        assert_close(next(prefetcher), batch)
        next(plain)
    assert list(prefetcher) == []
    assert prefetcher.get_state() == plain.get_state()
    prefetcher.set_state(run().iterate().get_state())
    assert_close(list(prefetcher), expected)


def test_an_example_that_did_not_fit_the_last_pack_survives_a_resume_at_any_step():
    batches = turnpack.batches(examples([6, 6, 3]), seq_len=8, global_batch_size=1, epochs=2)
    prefetcher, unbroken = Prefetcher(batches.iterate(), "cpu"), list(map(to_torch, batches))
    assert sum(int(batch["segment_ids"].count_nonzero()) for batch in unbroken) == 2 * 15
    for done, _ in enumerate(prefetcher, 1):
        assert_close(list(Prefetcher(batches.iterate(prefetcher.get_state()), "cpu")), unbroken[done:])


def test_the_prefetcher_converts_a_batch_before_it_is_asked_for():
    converted = []
    next(Prefetcher(run().iterate(), "cpu", convert=lambda batch, device: converted.append(batch)))
    np.testing.assert_equal(converted, [run()[0], run()[1]])


def test_the_prefetcher_raises_at_the_bad_batch_and_does_not_pass_over_it():
    good, foreign = turnpack.Example([5, 6], [0, 1]), turnpack.Example([5, 9999], [0, 1])
    chain = grain.MapDataset.source([good, foreign, good])
    batches = turnpack.batches(chain, seq_len=4, global_batch_size=1, packing="none", shuffle=False)
    prefetcher = Prefetcher(batches.iterate(), "cpu", convert=for_model(llama()))
    next(prefetcher)
    for _ in range(2):
        with pytest.raises(ValueError, match="the token 9999"):
            next(prefetcher)
    assert prefetcher.step == 1
