"""SmolVLM with its own weights. test_images.py has the same architecture with random ones."""

import torch
import transformers
from torch.testing import assert_close

import turnpack
from tests.support import images, models
from turnpack_adapters.hf import for_model


@torch.no_grad()
def test_smolvlm_has_the_same_loss_packed_unpacked_and_on_its_processors_own_inputs():
    small = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}  # for speed
    processor = transformers.AutoProcessor.from_pretrained(models.SMOLVLM, **small)
    config = transformers.AutoConfig.from_pretrained(models.SMOLVLM)
    config.text_config.num_hidden_layers = config.vision_config.num_hidden_layers = 2
    model = transformers.AutoModelForImageTextToText.from_pretrained(models.SMOLVLM, config=config, dtype=torch.float32)
    rows = [
        images.image_row(images.drawing(), question="What colour?", answer="Red."),
        images.image_row(question="Name a tree.", answer="Birch."),
        images.image_row(images.drawing((32, 80), "blue"), question="What colour?", answer="Blue."),
    ]
    corpus = turnpack.prepare(rows, turnpack.ChatFormat(processor))
    convert, total = for_model(model), 0
    for row, example in zip(rows, corpus, strict=True):
        own = processor.apply_chat_template(row["messages"], tokenize=True, return_dict=True, return_tensors="pt")
        labels = own["input_ids"].where(torch.tensor(example.weights) > 0, -100)
        total += model(**own, labels=labels).loss * example.weights.sum()
    for packing in "none", "in_batch":
        batches = turnpack.batches(corpus, seq_len=128, global_batch_size=3, packing=packing)
        assert_close(model(**convert(batches[0])).loss, total / batches.total_weight(0), atol=1e-4, rtol=1e-4)
