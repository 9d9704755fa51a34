import functools

import pytest
import torch
import transformers

import turnpack
from tests.support import images, models
from tests.support.architectures import assert_same, outcome, tiny, tiny_with_images
from turnpack_adapters.hf import for_model, with_packing

ROWS = [
    images.image_row(question="Name a tree.", answer="Birch."),
    images.image_row(images.drawing((112, 56)), question="What colour?", answer="It is red."),
    images.image_row(question="Name a fish.", answer="A cod."),
    images.image_row(images.drawing((56, 84), "blue"), images.drawing(), question="And these?", answer="Blue, red."),
    images.image_row(images.drawing((84, 84), "green"), question="What colour?", answer="Green."),
]


@functools.cache
def processor_for(family):
    if family == "smolvlm":
        small = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
        return transformers.AutoProcessor.from_pretrained(models.SMOLVLM, **small)
    if family == "llava":
        processor = images.processor(family)
        return type(processor)(
            processor.image_processor,
            processor.tokenizer,
            8,
            "default",
            processor.chat_template,
            num_additional_image_tokens=1,
        )
    return images.processor("qwen2_vl" if family.startswith("qwen") else family)


def loss_alone(model, processor, rows, corpus):
    """Each row through the processor and the model, with nothing of turnpack's but the weights."""
    total = 0
    for row, example in zip(rows, corpus, strict=True):
        pictures = [part["image"] for part in row["messages"][0]["content"] if "image" in part]
        text = processor.apply_chat_template(row["messages"])
        bos = processor.tokenizer.bos_token
        own = processor(
            text=[text],
            images=[pictures] if pictures else None,
            return_tensors="pt",
            add_special_tokens=not text.startswith(bos),
        )
        assert own["input_ids"][0].tolist() == example.tokens.tolist()
        losses = torch.nn.functional.cross_entropy(
            model(**own).logits[0, :-1], own["input_ids"][0, 1:], reduction="none"
        )
        total = total + losses @ torch.tensor(example.weights[1:])
    return total / corpus.report.trained_tokens


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("qwen2_vl", "sdpa"),
        ("qwen2_5_vl", "eager"),
        ("qwen3_vl", "sdpa"),
        ("smolvlm", "sdpa"),
        ("gemma3", "sdpa"),
        ("llava", "eager"),
    ],
)
def test_packed_image_chats_have_the_loss_and_gradients_of_each_alone(family, attention):
    processor = processor_for(family)
    model = tiny_with_images(family, processor, attention)
    convert = for_model(model)
    for rows, split in (ROWS, 3), (ROWS[0:3:2], 2):  # with images, and with text alone
        corpus = turnpack.prepare(rows, turnpack.ChatFormat(processor))
        batch = turnpack.collate([corpus[:split], corpus[split:]], pad_id=corpus.pad_id, align=4)
        inputs = convert(batch)
        assert inputs["input_ids"].numel() == batch["tokens"].size or family == "gemma3"
        assert_same(outcome(model, model(**inputs).loss), outcome(model, loss_alone(model, processor, rows, corpus)))


def test_the_trainer_takes_image_chats(tmp_path):
    processor = processor_for("qwen2_vl")
    model = tiny_with_images("qwen2_vl", processor, layers=1)
    corpus = turnpack.prepare(ROWS, turnpack.ChatFormat(processor))
    expected = loss_alone(model, processor, ROWS, corpus).item()
    args = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no")
    trainer = with_packing(transformers.Trainer)(model, args, train_dataset=corpus, seq_len=128)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)


def test_a_text_model_is_refused_images():
    processor = processor_for("qwen2_vl")
    model = tiny("llama", vocab_size=len(processor.tokenizer), num_hidden_layers=1, max_position_embeddings=512)
    batch = turnpack.collate([turnpack.prepare(ROWS, turnpack.ChatFormat(processor))])
    with pytest.raises(ValueError, match="takes only text"):
        for_model(model)(batch)
