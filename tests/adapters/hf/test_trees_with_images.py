import pytest

import turnpack
from tests.adapters.hf.test_images import ROWS, loss_alone, processor_for
from tests.support import images
from tests.support.architectures import assert_same, outcome, tiny_with_images
from turnpack_adapters.hf import for_model

QUESTION = "Name a tree, a fish and a bird. " * 6
TEXT = [images.image_row(question=QUESTION, answer=answer) for answer in ("Birch, cod, wren.", "Oak, eel, owl.")]
PICTURED = [images.image_row(images.drawing((56, 56), c), question=QUESTION, answer="No.") for c in ("red", "blue")]


@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3"])
def test_text_shares_its_prefix_beside_examples_with_images_which_share_nothing(family):
    processor, rows = processor_for(family), [TEXT[0], PICTURED[0], ROWS[1], TEXT[1], PICTURED[1]]
    model, corpus = tiny_with_images(family, processor), turnpack.prepare(rows, turnpack.ChatFormat(processor))
    options = {"packing": "in_batch", "shuffle": False, "share_prefixes": True}
    batch = turnpack.batches(corpus, seq_len=512, global_batch_size=5, **options)[0]
    own = [(batch["example_ids"] == number).sum() for number in range(1, 6)]
    assert (own == corpus.lengths).tolist() == [True, True, True, False, True]
    inputs = for_model(model)(batch)
    assert inputs["input_ids"].numel() == batch["tokens"].size or family == "gemma3"
    assert_same(outcome(model, model(**inputs).loss), outcome(model, loss_alone(model, processor, rows, corpus)))
