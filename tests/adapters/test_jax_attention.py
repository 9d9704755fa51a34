"""`attention` and the chunked loss, against the dense mask and the whole logits."""

import functools
import itertools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import turnpack
from tests.support import trees
from turnpack_adapters.jax import attention, example_log_probs, group_log_probs, to_jax, token_log_probs, weighted_loss


def drawn(seed, width, shared, rows=2):
    """A batch with gaps between its examples, or with trees, and an empty row now and then."""
    random = np.random.default_rng(seed)
    examples = trees.forest(seed, int(random.integers(1, 30)), max(9, int(random.integers(width // 4, width - 3))))
    options = {"share_prefixes": True} if shared else {"align": 1 if width % 4 else 4}
    return turnpack.batches(examples, seq_len=width, global_batch_size=rows, seed=seed, **options)[0]


def owners(batch):
    return batch.get("example_ids", batch.get("segment_ids"))


def dense_mask(batch, window):
    if "subtree_end" in batch:
        return trees.dense_mask(batch, window)
    ids = batch["segment_ids"]
    distance = np.subtract.outer(*[np.arange(ids.shape[1])] * 2)
    return ((ids[:, :, None] == ids[:, None, :]) & (distance >= 0) & (distance < (window or np.inf)))[:, None]


def heads(batch, seed=0, dtype=jnp.float32):
    """A query, a key, a value, and a cotangent that is 0 on padding."""
    random = np.random.default_rng(seed)
    *inputs, cotangent = (random.normal(size=(*batch["tokens"].shape, count, 8)) for count in (4, 2, 2, 4))
    return [array.astype(dtype) for array in (*inputs, cotangent * (owners(batch) > 0)[..., None, None])]


def with_gradients(attend):
    def results(query, key, value, cotangent, other):
        output, backward = jax.vjp(lambda *inputs: attend(*inputs, other), query, key, value)
        return output, *backward(cotangent)

    return results


dense = jax.jit(with_gradients(lambda *inputs: jax.nn.dot_product_attention(*inputs[:3], mask=inputs[3])))


def assert_as_dense(found, batch, inputs, window=None, tolerance=2e-5):
    wanted = dense(*(array.astype(jnp.float32) for array in inputs), dense_mask(batch, window))
    found = [np.asarray(array, np.float32) for array in found]
    assert all(np.isfinite(array).all() for array in found)
    real = owners(batch) > 0
    for ours, theirs in zip((found[0][real], *found[1:]), (np.asarray(wanted[0])[real], *wanted[1:]), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("width", "window", "implementation"),
    [(37, 1, None), (396, 140, None), (129, 20, "splash")],
)
def test_values_and_gradients_are_those_of_the_dense_mask_with_one_compilation(width, window, implementation):
    traces = []

    @jax.jit
    @with_gradients
    def ours(query, key, value, batch):
        traces.append(batch)
        return attention(query, key, value, batch, window=window, implementation=implementation)

    for seed, shared in itertools.product(range(4), (False, True)):
        inputs = heads(batch := drawn(seed, width, shared), seed)
        assert_as_dense(ours(*inputs, to_jax(batch)), batch, inputs, window)
    assert len(traces) == 2


def test_a_row_alone_keeps_its_type_under_vmap_with_any_scale_and_a_window_past_the_width():
    inputs = heads(batch := drawn(0, 37, shared=True), dtype=jnp.float16)
    ours = jax.vmap(functools.partial(attention, window=2**40, scale=1 / np.sqrt(8)))
    with jax.numpy_rank_promotion("raise"):
        found = jax.jit(with_gradients(ours))(*inputs, batch)
    assert found[0].dtype == jnp.float16
    assert_as_dense(found, batch, inputs, tolerance=0.01)


def test_splash_takes_a_long_row_in_chunks():
    batch = drawn(3, 2100, shared=False, rows=1)
    inputs = [array[:, :, :1] for array in heads(batch)]
    ours = jax.jit(with_gradients(functools.partial(attention, implementation="splash")))
    assert_as_dense(ours(*inputs, to_jax(batch)), batch, inputs)


@pytest.mark.parametrize(
    ("kinds", "implementation"),
    [((AxisType.Auto,) * 2, "splash"), ((AxisType.Explicit,) * 2, None), ((AxisType.Explicit, AxisType.Auto), None)],
)
def test_it_runs_under_remat_on_a_mesh_and_keeps_the_sharding(kinds, implementation):
    mesh = jax.make_mesh((2, 2), ("data", "model"), kinds)
    inputs = heads(batch := drawn(1, 140, shared=True))
    sharding = NamedSharding(mesh, PartitionSpec("data", None, "model"))
    ours = jax.jit(with_gradients(jax.checkpoint(functools.partial(attention, implementation=implementation))))
    found = ours(*jax.device_put(inputs, sharding), to_jax(batch, NamedSharding(mesh, PartitionSpec("data"))))
    assert found[0].sharding.is_equivalent_to(sharding, 4)
    assert_as_dense(found, batch, inputs)


@pytest.mark.parametrize("spec", [None, PartitionSpec("data", "sequence")])
def test_explicit_axes_need_no_batch_that_is_cut_as_the_states_are(spec):
    mesh = jax.make_mesh((2, 2), ("data", "sequence"), (AxisType.Explicit,) * 2)
    pairs = trees.rollouts(4, 2, prompt_length=4, grouped=True)
    batch = turnpack.batches(pairs, seq_len=64, global_batch_size=2)[0]

    @jax.jit
    @jax.grad
    def gradient(states, batch):
        log_probs = token_log_probs(attention(states, states, states, batch)[:, :, 0], lambda x: jnp.tile(x, 8), batch)
        return weighted_loss(log_probs, batch) + group_log_probs(log_probs, batch).chosen.mean()

    states = heads(batch)[0]
    with jax.set_mesh(mesh):
        found = gradient(
            jax.device_put(states, spec or PartitionSpec("data")), jax.device_put(batch, spec or PartitionSpec())
        )
    np.testing.assert_allclose(found, gradient(states, batch), atol=1e-6)


def test_it_runs_in_bfloat16_inside_a_shard_map():
    inputs = heads(batch := drawn(2, 140, shared=False, rows=4), dtype=jnp.bfloat16)
    mesh, rows = jax.make_mesh((4,), ("data",), (AxisType.Auto,)), PartitionSpec("data")
    found = jax.jit(jax.shard_map(with_gradients(attention), mesh=mesh, in_specs=rows, out_specs=rows))(*inputs, batch)
    assert {array.dtype for array in found} == {jnp.dtype(jnp.bfloat16)}
    assert_as_dense(found, batch, inputs, tolerance=0.06)


@pytest.mark.parametrize("shared", [False, True])
def test_blocks_that_no_example_needs_are_not_read(shared):
    """A block that was computed and masked would spread its NaN."""
    examples = [turnpack.Example(np.full(128, number), np.ones(128)) for number in range(3)]
    batch = turnpack.batches(examples, seq_len=384, global_batch_size=1, share_prefixes=shared)[0]
    query, key, value, _ = heads(batch)
    value[:, :128] = np.nan
    assert np.isfinite(attention(query, key, value, batch))[:, 128:].all()


def packed_stand_in(query, key, value, *, q_seqlen, q_offsets, sliding_window_length, **_):
    """What cuDNN's packed attention is documented to give, from its lengths and offsets alone."""
    slots = jnp.arange(query.shape[1])
    inside = (q_offsets[:, :-1, None] <= slots) & (slots < (q_offsets[:, :-1] + q_seqlen)[..., None])
    mask = (inside[..., None] & inside[..., None, :]).any(1)[:, None]
    window = sliding_window_length and (sliding_window_length - 1, 0)
    return jax.nn.dot_product_attention(query, key, value, mask=mask, scale=1, is_causal=True, local_window_size=window)


@pytest.mark.parametrize("is_right", [True, False])
def test_on_a_gpu_cudnn_is_used_only_if_it_passes_the_trial(is_right, monkeypatch, caplog):
    from jax._src.cudnn import fused_attention_stablehlo

    calls = []

    def kernel(*inputs, **options):
        calls.append(inputs[0].shape[1])
        return packed_stand_in(*inputs, **options) if is_right else jax.nn.dot_product_attention(*inputs)

    monkeypatch.setattr(fused_attention_stablehlo, "dot_product_attention", kernel)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    window = 30 if is_right else None  # a trial is remembered for its kind of layer
    ours = jax.jit(with_gradients(functools.partial(attention, window=window)))
    many = turnpack.collate([[turnpack.Example([1, 2], [0, 1])] * 70, []], seq_len=140)
    with caplog.at_level(logging.INFO, "turnpack"):
        ours.trace(*heads(many), many)
        for batch in (drawn(4, 140, shared=False), many) * is_right:
            assert_as_dense(ours(*heads(batch), batch), batch, heads(batch), window)
    assert (140 in calls) == is_right == ("its result differs" not in caplog.text)


@pytest.mark.cuda
def test_cudnn_has_the_values_and_gradients_of_the_dense_mask():
    inputs = heads(batch := drawn(4, 512, shared=False), dtype=jnp.bfloat16)
    ours = jax.jit(with_gradients(functools.partial(attention, implementation="cudnn")))
    assert_as_dense(ours(*inputs, to_jax(batch)), batch, inputs, tolerance=0.06)


def test_wrong_arguments_are_refused():
    query, key, value, _ = heads(batch := drawn(0, 37, shared=True))
    for arguments, options, advice in [
        ((query.swapaxes(1, 2), key, value, batch), {}, r"\[rows, width, heads, size\]"),
        ((query[:, :, :3], key, value, batch), {}, "a multiple of the key's"),
        ((query, key, value, batch["example_ids"]), {}, "the whole batch"),
        ((query, key, value, batch), {"window": 0}, "window"),
        ((query, key, value, batch), {"implementation": "cudnn"}, "cannot take shared prefixes"),
    ]:
        with pytest.raises(ValueError, match=advice):
            attention(*arguments, **options)


@pytest.mark.parametrize(("chunk", "kind"), [(1, None), (16, AxisType.Auto), (7, AxisType.Explicit)])
def test_the_chunked_loss_is_that_of_the_whole_logits(chunk, kind):
    batch = drawn(5, 70, shared=chunk == 7, rows=4)
    random = np.random.default_rng(0)
    weights = batch["loss_weights"] = batch["loss_weights"] * random.random((4, 70), np.float32)
    hidden, table = (random.standard_normal(shape, np.float32) for shape in ((4, 70, 8), (64, 8)))

    def ours(hidden, table, batch):
        log_probs = token_log_probs(hidden, lambda x: 3 * jnp.tanh(x @ table.T), batch, chunk=chunk)
        return weighted_loss(log_probs, batch), (log_probs, example_log_probs(log_probs, batch))

    def whole(hidden, table):
        scores = jax.nn.log_softmax(3 * jnp.tanh(hidden @ table.T))
        log_probs = jnp.take_along_axis(scores, batch["targets"][..., None], -1)[..., 0] * (weights != 0)
        sums = jnp.einsum("rs,rse->re", log_probs * weights, owners(batch)[..., None] == np.arange(1, 71))
        return -(log_probs * weights).sum() / weights.sum(), (log_probs, sums)

    sharding = kind and NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), PartitionSpec("data"))
    step = jax.jit(jax.value_and_grad(ours, (0, 1), has_aux=True))
    placed = jax.device_put((hidden, table), (sharding, sharding and sharding.update(spec=PartitionSpec())))
    found = step(*placed, to_jax(batch, sharding))
    wanted = jax.jit(jax.value_and_grad(whole, (0, 1), has_aux=True))(hidden, table)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-5), found, wanted)
    empty = to_jax(batch | {"loss_weights": 0 * weights}, sharding)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(jax.device_get(step(*placed, empty))))


def test_a_trained_target_without_a_logit_gives_nan():
    batch = {"targets": np.array([[3, 4, 4]]), "loss_weights": np.array([[1.0, 1.0, 0.0]])}
    found = jax.jit(lambda hidden: token_log_probs(hidden, jnp.negative, batch))(np.ones((1, 3, 4)))
    np.testing.assert_allclose(found, [[-np.log(4), np.nan, 0]], rtol=1e-6)
