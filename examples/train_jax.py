"""Trains a small transformer on packed chats under `jit`, and resumes from its Orbax checkpoint.

python examples/train_jax.py [DATA] --checkpoints FOLDER --steps 4
python examples/train_jax.py [DATA] --checkpoints FOLDER --steps 8      # goes on at step 4
"""

import argparse
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import turnpack
from turnpack_adapters.jax import attention_mask, host_batches, to_jax

SEQ_LEN, HIDDEN, HEADS = 256, 32, 2


def initial(vocab_size):
    shapes = {
        "tokens": (vocab_size, HIDDEN),
        "positions": (SEQ_LEN, HIDDEN),
        "qkv": (3, HIDDEN, HEADS, HIDDEN // HEADS),
    }
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return {name: 0.1 * jax.random.normal(key, shape) for key, (name, shape) in zip(keys, shapes.items(), strict=True)}


def loss_of(params, batch):
    hidden = params["tokens"][batch["tokens"]] + params["positions"][batch["position_ids"]]
    query, key, value = jnp.einsum("rwd,pdhs->prwhs", hidden, params["qkv"])
    attended = jax.nn.dot_product_attention(query, key, value, mask=attention_mask(batch["segment_ids"]))
    hidden += attended.reshape(hidden.shape)
    right = (hidden * params["tokens"][batch["targets"]]).sum(-1)
    losses = jax.nn.logsumexp(hidden @ params["tokens"].T, axis=-1) - right
    total = batch["loss_weights"].sum()  # of the global array, so over all hosts
    return (losses * batch["loss_weights"]).sum() / jnp.where(total > 0, total, 1)


@jax.jit
def train_step(params, batch):
    loss, gradients = jax.value_and_grad(loss_of)(params, batch)
    return jax.tree.map(lambda param, gradient: param - 3.0 * gradient, params, gradients), loss


def train(args, folder):
    mesh = Mesh(jax.devices(), "data")
    by_rows = NamedSharding(mesh, PartitionSpec("data"))
    chat = turnpack.ChatFormat.from_pretrained(args.model)
    corpus = turnpack.prepare(args.data, chat, max_len=SEQ_LEN)
    batches = turnpack.batches(corpus, seq_len=SEQ_LEN, global_batch_size=2 * mesh.size, steps=args.steps)
    iterator = host_batches(batches, by_rows).iterate()
    params = jax.device_put(initial(len(chat.tokenizer)), NamedSharding(mesh, PartitionSpec()))

    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(max_to_keep=1)) as checkpoints:
        if checkpoints.latest_step() is not None:
            items = ocp.args.Composite(params=ocp.args.StandardRestore(params), data=ocp.args.JsonRestore())
            saved = checkpoints.restore(checkpoints.latest_step(), args=items)
            params = saved["params"]
            iterator.set_state(saved["data"])
        for batch in iterator:
            params, loss = train_step(params, to_jax(batch, by_rows))
            print(f"step {iterator.step - 1} loss {loss:.6f}")
            items = ocp.args.Composite(
                params=ocp.args.StandardSave(params), data=ocp.args.JsonSave(iterator.get_state())
            )
            checkpoints.save(iterator.step, args=items)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", default=Path(__file__).with_name("chats.jsonl"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    parser.add_argument("--steps", type=int, default=6, help="the length of the whole run")
    parser.add_argument("--checkpoints", type=Path, help="by default a temporary folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train(args, Path(args.checkpoints or scratch).absolute())
