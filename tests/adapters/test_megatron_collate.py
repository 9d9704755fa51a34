"""`text_chat_collate_fn` sees a data set one micro-batch at a time, and must judge it as `prepare` judges the whole."""

import pytest

import turnpack
from tests.support import tokenizers
from tests.support.masks import exchanges
from turnpack_adapters.megatron import text_chat_collate_fn

TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}</s>{% endfor %}{{ '<a>' * add_generation_prompt }}"
SHORT, DROPPED, CUT = exchanges("?", "Oak."), exchanges("?" * 60, "A"), exchanges("?", "Oak.", "?", "Elm " * 12)


def fix_of(call):
    try:
        call()
    except turnpack.DataError as error:
        return error.fix
    return None


@pytest.mark.parametrize(
    ("long", "short_rows", "is_refused"),
    [(DROPPED, 23, True), (DROPPED, 24, False), (CUT, 220, True), (CUT, 240, False)],
)
def test_a_large_loss_is_refused_where_prepare_refuses_it(long, short_rows, is_refused):
    chat, rows = tokenizers.custom(TEMPLATE), [SHORT] * short_rows + [long] * 6

    def collated():
        for start in range(0, len(rows), 50):
            text_chat_collate_fn(rows[start : start + 50], chat, max_length=48, warn_on_all_masked=False)

    expected = {"overlong": "turns"} if is_refused else None
    assert fix_of(lambda: turnpack.prepare(rows, chat, max_len=48)) == fix_of(collated) == expected


def test_overlong_raise_names_the_row():
    with pytest.raises(turnpack.DataError, match="row 1: The example has"):
        text_chat_collate_fn([SHORT, CUT], tokenizers.custom(TEMPLATE), max_length=48, overlong="raise")


def test_a_bos_that_the_tokenizer_is_later_told_to_add_is_added():
    tokenizer, rows = tokenizers.bytewise(TEMPLATE), [{"text": "Oak."}]
    for adds in False, True, False:
        tokenizer.add_bos_token = adds
        assert (text_chat_collate_fn(rows, tokenizer)["tokens"][0, 0] == tokenizer.bos_token_id) == adds
