"""A blend of corpora. It refers to their examples, and copies none."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import xxhash

from turnpack.batching.plan.draws import uniform
from turnpack.corpus.corpus import Corpus, selection_of
from turnpack.corpus.report import combined
from turnpack.corpus.selection import Selection
from turnpack.errors import require_choice, require_count
from turnpack.values import Ints

_log = logging.getLogger("turnpack")
_MOST_COPIES = 10_000


def mix(
    corpora: Mapping[str, Corpus],
    weights: Mapping[str, float] | Sequence[float] | None = None,
    *,
    by: Literal["examples", "tokens"] = "examples",
    size: int | None = None,
    seed: int = 0,
) -> Corpus:
    """One corpus in which each source has its weight's share. Its batches have `source_ids`.

    A source is repeated whole as often as fits its share, and a seeded choice of its examples fills the rest.

    Args:
        corpora: The sources by name.
        weights: Their shares, in any unit. By default each source is there once.
        by: Whether the shares are of `"examples"` or of trained `"tokens"`.
        size: Examples in the mixture, and so in one epoch. By default the fewest that leave no example out.
        seed: Chooses the examples that fill a share.
    """
    if not isinstance(corpora, Mapping) or not corpora:
        raise ValueError("mix needs a dict of corpora by name, such as {'chat': chats, 'maths': sums}.")
    require_choice("by", by, ("examples", "tokens"))
    require_count("seed", seed, 0)
    sources = {name: selection_of(corpus) for name, corpus in corpora.items()}
    for name, corpus in corpora.items():
        if not len(corpus):
            raise ValueError(f"The corpus {name!r} is empty. Leave it out.")
    pad_ids = {corpus.pad_id for corpus in corpora.values()} - {None}
    if len(pad_ids) > 1:
        raise ValueError(f"The corpora have the pad ids {pad_ids}, so their tokenizers differ. Prepare them with one.")
    vocabularies = {source.vocabulary: name for name, source in sources.items() if source.vocabulary}
    if len(vocabularies) > 1:
        names = " and ".join(map(repr, vocabularies.values()))
        raise ValueError(f"The corpora {names} have other vocabularies. Prepare them with one tokenizer.")

    counts = _counts(corpora, weights, by, size)
    digest = xxhash.xxh3_128()
    picks, start = [], 0
    for (name, corpus), count in zip(corpora.items(), counts.tolist(), strict=True):
        passes, rest = divmod(count, len(corpus))
        if passes > _MOST_COPIES:
            raise ValueError(f"These weights repeat {name!r} {passes:,} times. Lower its weight, or give size=.")
        if not passes:
            _log.warning("The mixture holds %d of the %d examples of %r, in every epoch.", rest, len(corpus), name)
        extra = np.argsort(uniform(np.arange(len(corpus)), f"mix {seed}"), kind="stable")[:rest]
        chosen = np.concatenate([np.tile(np.arange(len(corpus)), passes), np.sort(extra)])
        digest.update(sources[name].select(chosen).fingerprint.encode())
        picks.append(start + sources[name].places[chosen])
        start += int(sources[name].starts[-1])
    mixture = Selection(
        [shard for source in sources.values() for shard in source.shards],
        combined(source.accounts for source in sources.values()),
        digest.hexdigest(),
        next(iter(pad_ids), None),
        next(iter(vocabularies), None),
        np.concatenate(picks),
        np.repeat(np.arange(len(counts), dtype=np.int32), counts),
        tuple(corpora),
    )
    return Corpus(mixture)


def _counts(corpora: Mapping[str, Corpus], weights: Any, by: str, size: int | None) -> Ints:
    """How many examples each source gives."""
    sizes = np.array([len(corpus) for corpus in corpora.values()])
    if isinstance(weights, Mapping):
        if weights.keys() != corpora.keys():
            raise ValueError(f"weights names {list(weights)}, but the corpora are {list(corpora)}.")
        weights = [weights[name] for name in corpora]
    shares = np.array(sizes if weights is None else weights, float)
    if shares.shape != sizes.shape or not (np.isfinite(shares).all() and shares.min() >= 0 and shares.any()):
        raise ValueError(f"weights must be one number from 0 for each of {list(corpora)}, not all 0; got {weights}.")
    if by == "tokens" and weights is not None:
        shares /= [corpus.report.trained_tokens / len(corpus) for corpus in corpora.values()]
    shares /= shares.sum()
    if size is None:
        size = math.ceil((sizes[shares > 0] / shares[shares > 0]).max() - 1e-6)
    require_count("size", size)
    size = int(size)
    counts = np.floor(shares * size + 1e-6).astype(np.int64)
    counts[np.argsort(counts - shares * size, kind="stable")[: size - counts.sum()]] += 1
    return counts
