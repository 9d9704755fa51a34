"""Examples that share prefixes, and a slow reading of a Batch of trees that follows only the documented rule."""

import numpy as np

from turnpack import Example
from turnpack.fields import Preference


def forest(seed, count=24, longest=90, vocabulary=61, extras=False):
    """Each example begins with some part of an earlier one, or with nothing. Its loss starts anywhere, or nowhere."""
    random, found = np.random.default_rng(seed), []
    for number in range(count):
        earlier = found[random.integers(number)].tokens if number and random.random() < 0.85 else np.zeros(0, int)
        prefix = earlier[: random.integers(len(earlier) // 2, len(earlier) + 1)][: longest - 8]
        most = longest - len(prefix)
        own = random.integers(3, 3 + vocabulary, random.integers(1, (min(most, 20) if len(prefix) else most) + 1))
        tokens = np.append(prefix, own)
        first = random.integers(max(len(tokens) - 12, 0) if random.random() < 0.8 else 0, len(tokens) + 1)
        weights = (np.arange(len(tokens)) >= first) * (random.random(len(tokens)) < 0.9)
        numbers = {"advantage": random.random(), "top": random.integers(1, 99, (len(tokens), 2))} if extras else {}
        found.append(Example(tokens, weights, extras=numbers))
    return found


def rollouts(prompts, each, prompt_length=40, seed=0, grouped=False):
    """Answers of 3 to 12 tokens to each prompt. With `grouped`, those to one prompt are a group."""
    random, found = np.random.default_rng(seed), []
    for _ in range(prompts):
        prompt = random.integers(3, 64, prompt_length)
        for place in range(each):
            tokens = np.append(prompt, random.integers(3, 64, random.integers(3, 13)))
            preference = Preference(place == 0, place, each) if grouped else None
            found.append(Example(tokens, np.arange(len(tokens)) >= prompt_length, preference=preference))
    return found


def seen(batch, row, query):
    return [key for key in range(query + 1) if query < batch["subtree_end"][row, key]]


def paths(batch):
    """For each row, the slots of each example in the order of the ids. They are the ancestors of its last slot."""
    return [
        [seen(batch, row, np.flatnonzero(ids == number)[-1]) for number in range(1, ids.max() + 1)]
        for row, ids in enumerate(batch["example_ids"])
    ]


def dense_mask(batch, window=None):
    rows, width = batch["tokens"].shape
    mask = np.zeros((rows, 1, width, width), bool)
    for row, query in np.ndindex(rows, width):
        mask[row, 0, query, seen(batch, row, query)[-(window or width) :]] = True
    return mask
