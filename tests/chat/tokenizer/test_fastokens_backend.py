import random

import pytest
from tokenizers import AddedToken, normalizers

from tests.support import models, tokenizers
from tests.support.backends import STRIPPING, check_encoder, copy_of, mixed_texts, splitting
from turnpack.chat.tokenizer.description import Description
from turnpack.chat.tokenizer.encoder import Encoder


@pytest.mark.parametrize("kind", ["as it is", "stripping", "split and nfc"])
def test_fastokens_gives_the_ids_and_spans_of_tokenizers(kind):
    core, rng = copy_of(models.SMOLLM), random.Random(kind)
    core.add_tokens([AddedToken("<é>", normalized=False)])
    if kind == "stripping":
        core.add_tokens([*STRIPPING, AddedToken("<w>", single_word=True)])
    if kind == "split and nfc":
        words = r"(?i:'s|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        core.normalizer, core.pre_tokenizer = normalizers.NFC(), splitting(words)
    assert check_encoder(core, mixed_texts(core, rng, 3000), rng)["fastokens"] > 1000


def test_a_pattern_that_it_runs_on_threads_rules_out_a_fork():
    core = tokenizers.bytewise("").backend_tokenizer
    assert Encoder(Description.of(core), allow_fast=True).survives_fork
    core.pre_tokenizer = splitting(r"\w+")
    assert not Encoder(Description.of(core), allow_fast=True).survives_fork
