import numpy as np
import pytest

from tests.support import models
from tests.support.masks import exchanges
from tests.support.tokenizers import sentencepiece, stock
from turnpack import ChatFormat, Corpus, Example, Truncate, batches, encode, prepare, split
from turnpack.tokens.truncate import chunks

CHAT = stock("smollm2")


def predictions(examples):
    """Each trained target with the token before it and its weight."""
    return [row for e in examples for row in zip(e.tokens[:-1], e.tokens[1:], e.weights[1:], strict=True) if row[2]]


@pytest.mark.parametrize("max_len", [2, 3, 8])
def test_each_target_is_trained_once_at_every_length(max_len):
    rows = [{"text": "abcdefghijklmnopqrstuvwxyz"[:count], "weight": 0.5} for count in range(1, 27)]
    corpus = prepare(rows, CHAT, max_len=max_len, overlong="chunk")
    for number, row in enumerate(rows):
        pieces, whole = [piece for piece in corpus if piece.origin.row == number], encode(row, CHAT)
        assert predictions(pieces) == predictions([whole])
        assert [len(piece) for piece in pieces[:-1]] == [max_len] * (len(pieces) - 1)
        assert (pieces[-1].turn_ends, {piece.weights[0] for piece in pieces}) == ((len(pieces[-1]),), {0})
    assert (corpus.report.rows_kept, corpus.lengths.max(), corpus.lengths.min()) == (26, max_len, 2)


@pytest.mark.parametrize("start", ["", " ", "\n\n", "It ends in </s> so ", "中"])
def test_only_the_first_piece_has_the_bos_and_only_the_last_the_eos(start, tmp_path):
    chat, row = ChatFormat(sentencepiece(models.template("smollm2"))), {"text": start + "red hen " * 9}
    prepare([row], chat, max_len=16, overlong="chunk", out=tmp_path)
    first, *others = Corpus.open(tmp_path)
    assert others
    assert [*first.tokens, *(token for piece in others for token in piece.tokens[1:])] == [*encode(row, chat).tokens]


def test_a_run_trains_as_many_tokens_as_the_texts_have_and_split_keeps_a_text_together():
    rows = [{"text": f"{number} " + "la " * number} for number in range(60)]
    corpus = prepare(rows, CHAT, max_len=32, overlong="chunk")
    run = batches(corpus, seq_len=32, global_batch_size=4)
    assert sum(batch["loss_weights"].sum() for batch in run) == prepare(rows, CHAT).report.trained_tokens
    train, validation = ({piece.origin.row for piece in part} for part in split(corpus, validation=0.3)[:2])
    assert validation
    assert train.isdisjoint(validation)


def test_an_answer_is_never_parted_from_its_question():
    rows = [exchanges("q", "a", "q" * 200, "a"), {"prompt": "p" * 100, "completion": "c" * 200}, exchanges("q", "a")]
    chunked, by_turns = (prepare(rows, CHAT, max_len=200, overlong=way) for way in ("chunk", "turns"))
    assert (list(chunked), chunked.report) == (list(by_turns), by_turns.report)
    assert (chunked.report.rows_cut, chunked.report.rows_dropped) == (1, 1)


def test_extras_stay_on_their_tokens():
    tokens = np.arange(10)
    pieces = chunks(Example(tokens, tokens > 0, extras={"twice": 2 * tokens, "reward": 0.5}), 4)
    assert [(piece.extras["twice"].tolist(), piece.extras["reward"]) for piece in pieces] == [
        ((2 * piece.tokens).tolist(), 0.5) for piece in pieces
    ]


def test_a_text_that_is_dropped_is_told_of_chunks():
    with pytest.raises(ValueError, match="all of a plain text is trained, in chunks"):
        Truncate(8, "turns")(encode({"text": "long" * 9}, CHAT))


def test_a_chat_that_is_trained_whole_is_still_cut_at_its_turns_when_it_comes_from_a_corpus(tmp_path):
    rows = [{"messages": [{"role": role, "content": "Low tide. " * 3} for role in ["user", "assistant"] * 4]}]
    rows.append({"text": "Low tide. " * 60})
    prepare(rows, CHAT, train_on="all", out=tmp_path)
    wanted = [Truncate(300)(encode(row, CHAT, train_on="all")) for row in rows]
    assert list(map(Truncate(300), Corpus.open(tmp_path))) == wanted
    assert isinstance(wanted[0], Example)
    assert len(wanted[1]) > 1
