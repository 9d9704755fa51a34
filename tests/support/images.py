"""Drawn images, and processors of three families around a small tokenizer."""

import functools

import transformers
from PIL import Image, ImageDraw

from tests.support.models import SMOLVLM, small_tokenizer, template


def drawing(size=(64, 48), colour="red"):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((4, 4, size[0] - 4, size[1] - 4), fill=colour)
    return image


def image_row(*images, question="What fruit?", answer="Plum."):
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
    reply = [{"type": "text", "text": answer}]
    return {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": reply}]}


class Qwen2VLImagesOnly(transformers.Qwen2VLProcessor):
    """Without its video processor, which needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None


def tokenizer_with(tokens, **options):
    tokenizer = small_tokenizer(**options)
    tokenizer.add_special_tokens({"additional_special_tokens": tokens})
    return tokenizer


@functools.cache
def processor(family):
    """`smolvlm` is the Hub's own, with two tiles a side at most so that it is quick."""
    if family == "smolvlm":
        return transformers.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 1024})
    if family == "qwen2_vl":
        tokenizer = tokenizer_with(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"])
        return Qwen2VLImagesOnly(transformers.Qwen2VLImageProcessorPil(), tokenizer, None, template("qwen2_5_vl"))
    if family == "gemma3":
        named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        tokenizer = tokenizer_with(["<start_of_turn>", "<end_of_turn>"], extra_special_tokens=named)
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        return transformers.Gemma3Processor(pixels, tokenizer, template("gemma3"), image_seq_length=9)
    tokenizer = tokenizer_with(["<image>"], add_bos_token=True)
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    return transformers.LlavaProcessor(pixels, tokenizer, patch_size=8, chat_template=template("llava_next"))
