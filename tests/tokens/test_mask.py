import pytest

from tests.support import models
from tests.support.masks import answer, exchanges, row, system, trained, user
from tests.support.tokenizers import stock
from turnpack import DataError, Mask, Normalize, Render, Tokenize, chain, encode

TWO = exchanges("Ready?", "Yes.", "Go.", "Gone.")


@pytest.mark.parametrize(("train_on", "wanted"), [("assistant", ["Yes.", "Gone."]), ("last", ["Gone."])])
def test_train_on_chooses_the_answers(train_on, wanted):
    chat = models.chat()
    assert trained(encode(TWO, chat, train_on=train_on), chat) == [f"{text}<|im_end|>" for text in wanted]


def test_train_on_all_trains_every_token_that_can_be_predicted():
    example = encode(row(user("Only a question.")), models.chat(), train_on="all")
    assert example.weights.tolist() == [0] + [1] * (len(example) - 1)


def test_a_messages_weight_scales_its_turn_and_null_is_the_default():
    chat = stock("smollm2")
    messages = [user("a", weight=1), answer("b", weight=0.25), user("c"), answer("d", weight=0), user("e")]
    example = encode(row(*messages, answer("f", weight=None)), chat)
    assert trained(example, chat) == ["b<|im_end|>", "f<|im_end|>"]
    assert example.weights[example.weights > 0].tolist() == [0.25, 0.25, 1, 1]


def test_under_train_on_all_a_questions_weight_scales_its_text():
    chat = stock("smollm2")
    example = encode(row(system("s"), user("hidden", weight=0), answer("b", weight=2)), chat, train_on="all")
    assert chat.tokenizer.decode(example.tokens[1:][example.weights[1:] == 0]) == "hidden"
    assert chat.tokenizer.decode(example.tokens[example.weights == 2]) == "b<|im_end|>"


@pytest.mark.parametrize("messages", [[user("a")], [user("a"), answer("b", weight=0)]])
def test_nothing_to_train_is_never_an_all_zero_mask(messages):
    chat = models.chat()
    with pytest.raises(DataError, match="nothing to train"):
        encode(row(*messages), chat)
    assert chain(Normalize(), Render(chat), Tokenize(chat), Mask(on_error="skip"))(row(*messages)) is None
