import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import turnpack
from tests.adapters.samples import ROOT, examples, many
from tests.support import images
from turnpack import Example, collate
from turnpack.fields import Preference
from turnpack_adapters.jax import attention_mask, host_batches, to_jax, to_maxtext


def by_rows():
    return NamedSharding(Mesh(jax.devices()[:1], "data"), PartitionSpec("data"))


def traces(batches):
    seen = []
    step = jax.jit(lambda batch: seen.append(batch))
    for batch in batches:
        step(batch)
    return len(seen)


@pytest.mark.parametrize("sharded", [False, True])
def test_arrays_equal_the_batch(sharded):
    batch = collate([examples([3, 2]), []], seq_len=8)
    arrays = to_jax(batch, by_rows() if sharded else None)
    for name, array in batch.items():
        assert isinstance(arrays[name], jax.Array)
        np.testing.assert_array_equal(arrays[name], array, strict=True)


@pytest.mark.cuda
def test_arrays_land_on_the_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX is built without CUDA")
    arrays = to_jax(collate([examples([3, 2])]), by_rows())
    assert {device.platform for array in arrays.values() for device in array.devices()} == {"gpu"}


@pytest.mark.parametrize("convert", [to_jax, to_maxtext])
@pytest.mark.parametrize("packing", ["none", "offline"])
def test_one_trace_serves_any_number_of_segments_and_a_short_last_step(convert, packing):
    batches = turnpack.batches(examples([14, 5, 5, 4, *[2] * 7]), seq_len=14, global_batch_size=2, packing=packing)
    assert not batches[-1]["segment_ids"][-1].any()
    assert traces(map(convert, batches)) == 1


def test_attention_under_the_mask_equals_attention_on_each_example_alone():
    segments = to_jax(collate([examples([3, 2]), []], seq_len=8, align=4))["segment_ids"]
    values, mask = np.random.default_rng(0).normal(size=(2, 8, 2, 4)), np.asarray(jax.jit(attention_mask)(segments))
    attend = jax.jit(jax.nn.dot_product_attention, static_argnames="is_causal")
    packed = np.asarray(attend(values, values, values, mask=mask))
    for own in slice(0, 3), slice(4, 6):
        np.testing.assert_allclose(packed[0, own], attend(*[values[0, own]] * 3, is_causal=True), atol=1e-5)
    assert mask.any(axis=-1).all()


def test_maxtext_gets_its_six_keys_and_trains_a_stop_token_that_is_the_pad_id():
    row = [Example([11, 12, 13, 21, 22, 2], [0, 0, 0, 1, 1, 1]), Example([8, 9], [1, 1])]
    arrays = jax.device_get(to_maxtext(collate([row], seq_len=9, pad_id=2)))
    assert set(arrays) == {side + end for side in ("inputs", "targets") for end in ("", "_position", "_segmentation")}
    assert {(array.shape, array.dtype.name) for array in arrays.values()} == {((1, 9), "int32")}
    trained = arrays["targets_segmentation"] != 0
    assert (arrays["inputs"][trained].tolist(), arrays["targets"][trained].tolist()) == (
        [13, 21, 22, 8],
        [21, 22, 2, 9],
    )
    assert arrays["inputs_segmentation"].tolist() == [[1] * 6 + [2, 2, 0]]
    with pytest.raises(ValueError, match="MaxText knows only 0 and 1"):
        to_maxtext(collate([[Example([5, 6], [0, 0.5])]]))


def test_maxtext_is_refused_what_its_keys_have_no_place_for():
    rejected = Example([5, 6], [0, 1], preference=Preference(False))
    with pytest.raises(ValueError, match="MaxText would train on the rejected"):
        to_maxtext(collate([[rejected]]))
    with pytest.raises(ValueError, match="'advantage', which MaxText does not use"):
        to_maxtext(collate([[Example([5, 6], [0, 1], extras={"advantage": -1})]]))


def test_image_arrays_are_carried_and_can_be_padded_for_one_trace():
    rows = [images.image_row(*[images.drawing()] * count) for count in (2, 0, 1)]
    corpus = turnpack.prepare(rows, turnpack.ChatFormat(images.processor("gemma3")))
    batches = turnpack.batches(corpus, seq_len=128, global_batch_size=1, packing="none", shuffle=False)
    np.testing.assert_array_equal(to_jax(batches[0], by_rows())["pixel_values"], batches[0]["pixel_values"])

    shapes = {
        name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in batches[0].items() if "type" in name
    }
    shapes["pixel_values"] = jax.ShapeDtypeStruct((3, 3, 32, 32), np.float32)
    padded = [to_jax(batch, by_rows(), image_shapes=shapes) for batch in batches]
    assert traces(padded) == 1
    assert [batch["media_sizes"].item() for batch in padded] == [2, 0, 1]
    np.testing.assert_array_equal(padded[2]["pixel_values"][:1], batches[2]["pixel_values"])
    assert not padded[2]["pixel_values"][1:].any()

    with pytest.raises(ValueError, match=r"\(2, 3, 32, 32\), which does not fit into \(1, 3, 32, 32\)"):
        to_jax(batches[0], image_shapes=shapes | {"pixel_values": jax.ShapeDtypeStruct((1, 3, 32, 32), np.float32)})
    with pytest.raises(ValueError, match="token_type_ids"):
        to_jax(batches[0], image_shapes={"pixel_values": shapes["pixel_values"]})


def test_batches_that_are_already_one_ranks_are_not_split_again():
    with pytest.raises(ValueError, match="without rank and world_size"):
        host_batches(turnpack.batches(many(), seq_len=16, global_batch_size=4, world_size=2), by_rows())


def test_two_hosts_build_only_their_own_rows_of_the_same_global_batch_on_any_mesh():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.adapters.jax_host", address]
    options = {"cwd": ROOT, "env": os.environ | {"JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo"}, "text": True}
    hosts = [subprocess.Popen([*command, str(host)], stderr=subprocess.PIPE, **options) for host in range(2)]
    try:
        errors = [host.communicate(timeout=300)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], errors
