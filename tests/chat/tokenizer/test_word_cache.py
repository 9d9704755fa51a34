import json
import random

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers, trainers
from tokenizers.models import BPE

from tests.support import models
from turnpack.chat.loading import describe
from turnpack.chat.tokenizer.batch import TextBatch
from turnpack.chat.tokenizer.encoder import Encoder
from turnpack.chat.tokenizer.word_cache import WordCacheBackend

FRAGMENTS = [
    *[
        "the",
        " the",
        " red",
        " Red",
        "red",
        ",",
        ".",
        " ",
        "  ",
        "\n",
        "\t",
        "▁",
        " a",
        "a",
        "12",
        " 3",
        "é",
        "e\u0301",
    ],
    *["\u0301", "你好", "\U0001f469", "\x00", "\u00a0", "\u200b", "\ufb01", "</s>", "<l>", "<r>", "<w>", "<n>"],
]
PROSE = ["the red, the Red. a red a the", "red the  the. 12 a, the red"] * 4


def trained(kind, across=False):
    """BPE as Llama 2 and Gemma have it: nothing splits the text, though no merge runs over a space."""
    core = Tokenizer(BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(split=not across)
    letters = [f"<0x{byte:02X}>" for byte in range(256)]
    core.train_from_iterator(PROSE, trainers.BpeTrainer(special_tokens=letters, show_progress=False))
    spec = json.loads(core.to_str())
    spec["model"] |= {"byte_fallback": True}
    core = Tokenizer.from_str(json.dumps(spec | {"added_tokens": [], "pre_tokenizer": None}))
    if kind == "metaspace":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        marks = normalizers.Replace(" ", "▁")
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), marks]) if kind == "prepending" else marks
    return core


@pytest.mark.parametrize("kind", ["unigram", "metaspace", "prepending", "replacing"])
def test_word_by_word_gives_the_ids_and_spans_of_the_whole_text(kind):
    core = Tokenizer.from_str(describe(models.tokenizer(models.T5))) if kind == "unigram" else trained(kind)
    stripping = [AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True), AddedToken("<w>", single_word=True)]
    core.add_special_tokens(["</s>", *stripping])
    core.add_tokens([AddedToken("<n>", normalized=True)])
    rng = random.Random(kind)
    texts = ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 12))) for _ in range(3000)]
    borders = np.array([sorted(rng.sample(range(len(text) + 1), 2)) for text in texts])
    batch = TextBatch(texts, [()] * len(texts), borders, np.ones(len(texts), int))
    (tokens, offsets, spans), exact = WordCacheBackend(json.loads(core.to_str()), core).encode(batch)
    assert exact.sum() > 2000
    for index in np.flatnonzero(exact):
        whole, (start, stop) = core.encode(texts[index]), borders[index]
        assert tokens[offsets[index] : offsets[index + 1]].tolist() == whole.ids, ascii(texts[index])
        touched = [token for token, (a, b) in enumerate(whole.offsets) if a < stop and b > start]
        assert list(range(*spans[index])) == touched, ascii(texts[index])
    assert Encoder(core.to_str(), allow_fast=True).is_fast


def test_it_is_not_used_where_one_word_can_change_the_next():
    assert not Encoder(trained("metaspace", across=True).to_str(), allow_fast=True).is_fast
    (core := trained("prepending")).add_special_tokens(["Assistant"])
    assert not Encoder(core.to_str(), allow_fast=True).is_fast
    (core := trained("metaspace")).normalizer = normalizers.Replace("the red", "it")
    assert not Encoder(core.to_str(), allow_fast=True).is_fast
