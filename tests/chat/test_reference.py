import random

import pytest
from tokenizers import AddedToken, Tokenizer

from tests.support import models, tokenizers
from turnpack.chat.loading import describe
from turnpack.chat.reference import Reference

PIECES = ["<s>", "</s>", "<l>", "<r>", "<s><long>", "<long>", " ", "  ", "\n", "red", " red", "é"]


@pytest.mark.parametrize("make", [lambda: models.tokenizer(models.T5), lambda: tokenizers.sentencepiece("")])
def test_encoding_a_shared_beginning_once_changes_no_id_and_no_span(make):
    core, rng = Tokenizer.from_str(describe(make())), random.Random(0)
    core.add_special_tokens(["<s>", "<s><long>", AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True)])
    reference = Reference(core.to_str())
    for _ in range(400):
        head = "".join(rng.choices(PIECES, k=12))
        texts = [head + "".join(rng.choices(PIECES, k=4)) for _ in range(3)]
        borders = [[sorted(rng.sample(range(len(head) - 4, len(text) + 1), 2))] for text in texts]
        ours = reference.encode(texts, [()] * 3, borders)
        for (ids, (span,)), theirs, ((start, stop),) in zip(ours, core.encode_batch(texts), borders, strict=True):
            assert ids == theirs.ids, texts
            assert list(range(*span)) == [t for t, (a, b) in enumerate(theirs.offsets) if a < stop and b > start]
