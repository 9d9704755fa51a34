import datetime
import json

import pytest

from tests.support import models
from tests.support.masks import TOOLS, answer, calling, rendered, result, row, text_of, trained, user
from tests.support.tokenizers import TOOLS_LAST, bytewise, custom, stock
from turnpack import ChatFormat, TemplateError, encode

VALUES = [{"level": "low", "é": [" a ", None]}, {"metres": 3}, [{"level": "low"}, "x"], [1, 2], {}, []]


def conversation(value, **more):
    return row(user("a"), calling({"port": "p"}), result(value) | more, answer("b"), tools=TOOLS)


@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
def test_an_object_is_written_as_transformers_writes_it(name, value):
    chat = ChatFormat(bytewise(models.template(name)), date=datetime.date.today())
    example = encode(conversation(value), chat)
    assert text_of(example, chat) == rendered(chat.tokenizer, conversation(value)["messages"], TOOLS)
    assert trained(example, chat) == trained(encode(conversation("text"), chat), chat)


@pytest.mark.parametrize("name", [name for name in models.STOCK[::3] if not name.startswith(("llama3_", "gptoss"))])
def test_other_templates_are_given_its_json(name):
    def outcome(value):
        try:
            return encode(conversation(value), stock(name))
        except TemplateError as error:
            return str(error)

    for value in VALUES[0], VALUES[2]:
        assert outcome(value) == outcome(json.dumps(value, ensure_ascii=False))


def test_it_is_never_printed_by_python():
    chat = custom(TOOLS_LAST)
    assert r'"{\"level\": \"low\"}"' in text_of(encode(conversation({"level": "low"}), chat), chat)


def test_special_token_text_in_it_stays_text():
    chat = stock("llama3_1")
    stop = chat.tokenizer.convert_tokens_to_ids("<|eot_id|>")
    typed, plain = (encode(conversation({"type": "x", t: [t]}), chat).tokens.tolist() for t in ("<|eot_id|>", "x"))
    assert typed.count(stop) == plain.count(stop)


@pytest.mark.parametrize("value", VALUES[:2])
def test_its_weight_covers_all_of_it(value):
    chat = stock("llama3_1")
    example = encode(conversation(value, weight=0), chat, train_on="all")
    assert chat.tokenizer.decode(example.tokens[1:][example.weights[1:] == 0]) == json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize("number", ["42.5", "42", "-7", "1e+20", "0", 42.5])
def test_a_result_that_the_template_reads_as_a_number_is_followed(number):
    chat = custom(TOOLS_LAST)
    example = encode(conversation(number), chat)
    assert f" {number}[/RESULT]" in text_of(example, chat)
    assert trained(example, chat) == trained(encode(conversation("text"), chat), chat)
