"""The tests of video need torchvision, so `make test-video` runs those."""

import importlib.util

import numpy as np
import pytest
import torch
import transformers

import turnpack
from tests.support import images
from tests.support.architectures import assert_same, outcome, tiny_with_audio, tiny_with_images
from tests.support.clips import audio_processor, clip_row, frame_at, tone, video_processor
from turnpack_adapters.hf import for_model, with_packing
from turnpack_adapters.megatron import to_megatron

TEXT = clip_row("audio", question="Name a tree.", answer="Birch.")
SOUNDS = [TEXT, clip_row("audio", tone(0.5)), clip_row("audio", tone(0.3), tone(1.1, pitch=200)), TEXT]
FRAMES = np.stack([frame_at(index * 9, (56, 84)) for index in range(6)])
FILMS = [TEXT, clip_row("video", FRAMES), images.image_row(images.drawing()), clip_row("video", FRAMES[:2], FRAMES[2:])]


def loss_alone(model, processor, rows, corpus):
    """Each row through the processor and the model, with nothing of turnpack's but the weights."""
    total = 0
    for row, example in zip(rows, corpus, strict=True):
        options = {"do_sample_frames": False} if "'video'" in str(row) else {}
        own = processor.apply_chat_template(
            row["messages"], tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
        )
        assert own["input_ids"][0].tolist() == example.tokens.tolist()
        logits = model(**own, use_cache=False).logits[0, :-1]
        losses = torch.nn.functional.cross_entropy(logits, own["input_ids"][0, 1:], reduction="none")
        total = total + losses @ torch.tensor(example.weights[1:])
    return total / sum(example.weights.sum() for example in corpus)


def assert_exact(model, convert, processor, rows):
    corpus = turnpack.prepare(rows, turnpack.ChatFormat(processor))
    batch = turnpack.collate([corpus[:3], corpus[3:]], pad_id=corpus.pad_id, align=4)
    inputs = convert(batch)
    assert inputs["input_ids"].numel() == batch["tokens"].size  # still packed
    assert_same(outcome(model, model(**inputs).loss), outcome(model, loss_alone(model, processor, rows, corpus)))


def test_packed_audio_has_the_loss_and_gradients_of_each_example_alone():
    processor = audio_processor("qwen2_audio")
    model = tiny_with_audio("qwen2_audio", processor)
    assert_exact(model, for_model(model), processor, SOUNDS)


@pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="needs torchvision")
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "smolvlm2"])
def test_packed_video_has_the_loss_and_gradients_of_each_example_alone(family):
    processor = video_processor(family)
    model = tiny_with_images(family.removesuffix("2"), processor)
    convert = for_model(model)
    for rows in FILMS[2:3], FILMS:  # it has met images before its first video
        assert_exact(model, convert, processor, rows)


def test_a_model_that_hears_padding_gets_none_or_is_refused():
    processor = audio_processor("gemma3n")
    model, rows = tiny_with_audio("gemma3n", processor), [clip_row("audio", tone(0.53)), SOUNDS[2]]
    convert, corpus = for_model(model), turnpack.prepare(rows, turnpack.ChatFormat(processor))
    batch = turnpack.collate([corpus[:1], corpus[1:]], pad_id=corpus.pad_id)
    with pytest.raises(ValueError, match="a DataLoader's worker cannot"):
        list(torch.utils.data.DataLoader([batch], batch_size=None, collate_fn=convert, num_workers=1))
    with pytest.raises(ValueError, match="hears the padding of a clip"):
        convert(batch)
    for row, example, piece in zip(rows, corpus, turnpack.micro_batches(batch, 1), strict=True):
        expected = outcome(model, loss_alone(model, processor, [row], [example]))
        assert_same(outcome(model, model(**convert(piece)).loss), expected)


def test_a_model_that_would_pass_over_the_audio_is_refused():
    processor = audio_processor("qwen2_audio")
    model = tiny_with_images("llava", processor, layers=1)
    with pytest.raises(ValueError, match="`input_features`, which this LlavaForConditionalGeneration does not read"):
        for_model(model)(turnpack.collate([turnpack.prepare(SOUNDS, turnpack.ChatFormat(processor))]))


def test_the_trainer_takes_audio(tmp_path):
    processor = audio_processor("qwen2_audio")
    model = tiny_with_audio("qwen2_audio", processor, layers=1)
    corpus = turnpack.prepare(SOUNDS, turnpack.ChatFormat(processor))
    expected = loss_alone(model, processor, SOUNDS, corpus).item()
    args = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no")
    trainer = with_packing(transformers.Trainer)(model, args, train_dataset=corpus, seq_len=128)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)


def test_bridges_audio_step_gets_the_arrays_under_its_own_name():
    corpus = turnpack.prepare(SOUNDS[1:3], turnpack.ChatFormat(audio_processor("qwen2_audio")))
    batch = turnpack.collate([corpus[:1], corpus[1:]])
    given = to_megatron(batch)["audio_inputs"].normalized_for_model()
    np.testing.assert_equal(
        {name: value.numpy() for name, value in given.items()}, {name: batch[name] for name in given}
    )
    assert given.keys() == {"input_features", "feature_attention_mask"}
