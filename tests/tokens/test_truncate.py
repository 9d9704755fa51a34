import pytest

from tests.support import models
from tests.support.masks import answer, exchanges, row, trained, user
from turnpack import DataError, Example, Truncate, encode, prepare

TWO = exchanges("Ready?", "Yes.", "Go.", "Gone.")


def test_turns_cuts_after_the_last_whole_answer_that_fits():
    chat = models.chat()
    whole = encode(TWO, chat)
    first, second = whole.turn_ends
    for max_len, wanted in (first, first), (second - 1, first), (second, second), (len(whole), len(whole)):
        assert Truncate(max_len)(whole).tokens.tolist() == whole.tokens[:wanted].tolist()
    assert trained(Truncate(second - 1)(whole), chat) == ["Yes.<|im_end|>"]


def test_truncate_keeps_the_head_and_invents_no_stop_token():
    chat = models.chat()
    whole = encode(exchanges("Count.", "one two three four"), chat)
    assert trained(Truncate(len(whole) - 4, "truncate")(whole), chat) == ["one two"]


@pytest.mark.parametrize("overlong", ["turns", "truncate", "raise"])
@pytest.mark.parametrize("question", ["word " * 90, "Hi."])  # the second is behind a long default system prompt
def test_a_cut_inside_the_prompt_raises_or_drops_but_never_trains_nothing(overlong, question):
    example = encode(exchanges(question, "Done."), models.chat())
    with pytest.raises(DataError, match="more than max_len=24"):
        Truncate(24, overlong)(example)
    assert Truncate(24, overlong, on_error="skip")(example) is None


def test_drop_gives_none_only_past_the_limit():
    example = Example(range(14), [1] * 14)
    assert Truncate(13, "drop")(example) is None
    assert Truncate(14, "drop")(example) is example


ENDS = [[], [user("Thanks a lot.")], [user("More?"), answer("No.", weight=0)]]


@pytest.mark.parametrize("overlong", ["turns", "truncate"])
@pytest.mark.parametrize("end", ENDS)
def test_a_row_is_not_counted_as_cut_where_nothing_trained_was(end, overlong):
    chat, given = models.chat(), row(*exchanges("Ready?", "Yes, I am.")["messages"], *end)
    fits = encode(given, chat).turn_ends[0]
    (example,) = corpus = prepare([given], chat, max_len=fits, overlong=overlong)
    assert (len(example), trained(example, chat)) == (fits, ["Yes, I am.<|im_end|>"])
    assert (corpus.report.rows_kept, corpus.report.cut) == (1, {})
    assert prepare([given], chat, max_len=fits, overlong=overlong, train_on="all").report.rows_cut == 1
    assert prepare([given], chat, max_len=fits - 1, overlong="truncate").report.rows_cut == 1
