"""Stops a seeded run on two ranks, and goes on with it on four. The ranks are played in one process."""

import json
from pathlib import Path

import numpy as np

import turnpack


def ranks(corpus: turnpack.Corpus, world_size: int) -> list[turnpack.Batches]:
    options = {"seq_len": 256, "global_batch_size": 4, "seed": 7, "epochs": 3, "world_size": world_size}
    return [turnpack.batches(corpus, rank=rank, **options) for rank in range(world_size)]


def global_step(iterators: list) -> np.ndarray:
    return np.concatenate([next(iterator)["tokens"] for iterator in iterators])


if __name__ == "__main__":
    chat = turnpack.ChatFormat.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    corpus = turnpack.prepare(Path(__file__).with_name("chats.jsonl"), chat, max_len=256)

    before = [batches.iterate() for batches in ranks(corpus, 2)]
    steps = [global_step(before) for _ in range(3)]
    saved = json.dumps(before[0].get_state())  # the same on every rank, so one copy is enough
    print("saved", saved)

    after = [batches.iterate(state=json.loads(saved)) for batches in ranks(corpus, 4)]
    (unbroken,) = ranks(corpus, 1)
    steps += [global_step(after) for _ in range(after[0].step, len(unbroken))]

    same = all(np.array_equal(tokens, batch["tokens"]) for tokens, batch in zip(steps, unbroken, strict=True))
    print(f"all {len(steps)} steps equal the unbroken run: {same}")
