"""A fresh list of rollouts to one epoch of packed batches, as reinforcement learning needs at every step."""

import numpy as np

import turnpack
from benchmarks.common import spread, table, timed

COUNT, PER_PROMPT, SEQ_LEN = 1000, 8, 8192
EXTRAS = ["advantage", "logprobs"]


def _rollouts(seed, vocabulary, mean_length, container):
    """A quarter of the tokens are the prompt's. Each completion has a log-probability for each of its tokens."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(COUNT // PER_PROMPT):
        prompt = random.integers(vocabulary, size=random.integers(1, mean_length // 2))
        for length in random.integers(1, 3 * mean_length // 2, PER_PROMPT):
            ids, logprobs = random.integers(vocabulary, size=length), -random.exponential(size=length)
            arrays = {"prompt_ids": prompt, "completion_ids": ids, "logprobs": logprobs}
            rows.append({name: container(array) for name, array in arrays.items()} | {"advantage": random.normal()})
    return rows


def _tokens_served(rows, chat):
    corpus = turnpack.prepare(rows, chat, max_len=SEQ_LEN, extras=EXTRAS)
    batches = turnpack.batches(corpus, seq_len=SEQ_LEN, global_batch_size=8)
    return sum(np.count_nonzero(batch["segment_ids"]) for batch in batches)


def run(model, repeats):
    chat = turnpack.ChatFormat.from_pretrained(model)
    vocabulary, lines = len(chat.tokenizer), []
    _tokens_served(_rollouts(repeats, vocabulary, 8, np.asarray), chat)  # the first call imports Grain
    for mean_length in 256, 1024, 4096:
        line = [f"{mean_length:,}"]
        for container in np.ndarray.tolist, np.asarray:
            fresh = (_rollouts(seed, vocabulary, mean_length, container) for seed in range(repeats))
            line.append(spread([timed(_tokens_served, rows, chat)[0] for rows in fresh], ".2f"))
        lines.append(line)
    table(f"Seconds for {COUNT:,} rollouts", ["Mean tokens", "Python lists", "numpy arrays"], lines)
