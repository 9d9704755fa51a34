import pytest

from tests.support import models, tokenizers
from tests.support.masks import exchanges, text_of, trained
from turnpack import ChatFormat, encode


@pytest.mark.parametrize("completion", [" dry", " dry<|endoftext|>", " dry<|endoftext|>\n"])
def test_a_completion_ends_in_exactly_one_trained_eos(completion):
    chat = models.chat(models.GPT2)
    example = encode({"prompt": "Opposite of wet:", "completion": completion}, chat)
    assert example.tokens.tolist() == chat.tokenizer("Opposite of wet: dry<|endoftext|>")["input_ids"]
    assert trained(example, chat) == [" dry<|endoftext|>"]


def test_a_token_that_straddles_the_prompt_is_trained():
    chat = models.chat(models.GPT2)
    assert trained(encode({"prompt": "Colour: ", "completion": "red"}, chat), chat) == [" red<|endoftext|>"]


@pytest.mark.parametrize("prompt", ["red", "<s>red"])
def test_a_row_without_a_template_gets_the_tokenizers_own_bos_once(prompt):
    chat = ChatFormat(tokenizers.sentencepiece(""))
    example = encode({"prompt": prompt, "completion": " red"}, chat)
    assert example.tokens.tolist() == chat.tokenizer("red red</s>")["input_ids"]
    assert example.weights.tolist() == [0, 0, 1, 1]


def test_plain_text_is_trained_throughout():
    chat = models.chat(models.GPT2)
    assert trained(encode({"text": "One two three"}, chat), chat) == [" two three<|endoftext|>"]


@pytest.mark.parametrize(("name", "count"), [("llama3", 1), ("smollm2", 0)])
def test_there_is_no_bos_but_the_templates(name, count):
    chat = ChatFormat(tokenizers.bytewise(models.template(name), bos=True))
    assert text_of(encode(exchanges("Hi.", "Hello."), chat), chat).count("<s>") == count
