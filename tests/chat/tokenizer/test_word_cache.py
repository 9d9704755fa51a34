import random

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers

from tests.support import models
from tests.support.backends import STRIPPING, check_encoder, copy_of, mixed_texts
from turnpack.chat.tokenizer.batch import TextBatch
from turnpack.chat.tokenizer.description import Description
from turnpack.chat.tokenizer.encoder import Encoder
from turnpack.chat.tokenizer.word_cache import WordCacheBackend


def test_word_by_word_gives_the_ids_and_spans_of_the_whole_text():
    core, rng = copy_of(models.T5), random.Random(0)
    core.add_tokens([*STRIPPING, AddedToken("<w>", single_word=True, normalized=False)])
    texts, description = mixed_texts(core, rng, 3000), Description.of(core)
    assert WordCacheBackend(description, description.vocabulary()).encode(TextBatch.of(texts))[1].sum() > 1000
    assert Encoder(description, allow_fast=True).is_fast
    check_encoder(core, texts, rng)


@pytest.mark.parametrize(
    "change",
    [
        lambda core: core.add_special_tokens(["Assistant"]),
        lambda core: setattr(core, "normalizer", normalizers.Replace("the red", "it")),
        lambda core: setattr(core, "pre_tokenizer", pre_tokenizers.Metaspace(split=False)),
    ],
)
def test_it_is_not_used_where_one_word_can_change_the_next(change):
    change(core := copy_of(models.T5))
    assert not Encoder(Description.of(core), allow_fast=True).is_fast
