import itertools
import random

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from tests.support import models, tokenizers
from tests.support.masks import exchanges
from turnpack import ChatFormat, encode, prepare
from turnpack.chat.loading import describe
from turnpack.chat.tokenizer import encoder
from turnpack.chat.tokenizer.batch import TextBatch
from turnpack.chat.tokenizer.byte_level import ByteLevelBackend

FRAGMENTS = [
    *["the", " the", "'s", "'RE", "12345", " ", "   ", "\n", "\r\n", "\t", "é", "e\u0301", "\u0338", ">", "你好", "٣½"],
    *["\U0001f469‍\U0001f4bb", "\x00", "\x04", "\x1d", "\x85", "\u00a0", "\u2028", "\ufeff", "ﬁ", "\u212b", "ſ"],
    *["\u1100\u1161", "\U00010efd\u0316", "\U000e0001", "\U0010ffff", "<|endoftext|>", "<l>", "<r>", "<w>", "<é>"],
]


def description(kind):
    core = Tokenizer.from_str(describe(models.tokenizer(models.GPT2 if kind == "gpt2" else models.SMOLLM)))
    core.add_tokens([AddedToken("<é>", normalized=False)])
    if kind == "stripping":
        core.add_tokens(
            [AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True), AddedToken("<w>", single_word=True)]
        )
    if kind == "split and nfc":
        words = Regex(r"(?i:'s|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
        bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), bytes_only])
        core.normalizer = normalizers.NFC()
    return core.to_str()


def own_places(encoding, text):
    """Each token's place, without the white space that `<l>` and `<r>` take in."""
    for token, (start, stop) in zip(encoding.tokens, encoding.offsets, strict=True):
        strips = token.strip() in ("<l>", "<r>")
        yield (text.index(token.strip(), start), text.index(token.strip(), start) + 3) if strips else (start, stop)


@pytest.mark.parametrize("kind", ["gpt2", "smollm", "stripping", "split and nfc"])
def test_the_fast_tokenizer_gives_the_ids_and_spans_of_tokenizers(kind):
    rng, source = random.Random(kind), description(kind)
    texts = ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 8))) for _ in range(3000)]
    borders = np.array([sorted(rng.sample(range(len(text) + 1), 2)) for text in texts])
    quick = encoder.Encoder(source, allow_fast=True)
    batch = TextBatch(texts, [()] * len(texts), borders, np.ones(len(texts), int))
    (tokens, offsets, spans), by_fast = quick.encode(batch)
    assert by_fast > 500
    for index, theirs in enumerate(Tokenizer.from_str(source).encode_batch(texts)):
        assert tokens[offsets[index] : offsets[index + 1]].tolist() == theirs.ids, ascii(texts[index])
        start, stop = borders[index]
        touched = [token for token, (a, b) in enumerate(own_places(theirs, texts[index])) if a < stop and b > start]
        assert list(range(*spans[index])) == touched, ascii(texts[index])


def test_the_report_says_which_tokenizer_did_the_work():
    rows = [exchanges("a", "b"), exchanges("a\x04", "b")]  # SmolLM2's vocabulary lacks that byte
    assert prepare(rows, models.chat()).report.tokenizers == {"fastokens": 1, "tokenizers": 1}
    assert prepare(rows, ChatFormat(models.tokenizer(models.T5), template="plain")).report.tokenizers == {
        "tokenizers": 2
    }


def spoil(monkeypatch, when):
    right = ByteLevelBackend.encode

    def wrong(self, batch):
        tokens, exact = right(self, batch)
        return tokens._replace(ids=tokens.ids[::-1]) if any(when in text for text in batch.texts) else tokens, exact

    monkeypatch.setattr(ByteLevelBackend, "encode", wrong)


def sampled_row(chat):
    """A row that says "late", and whose text is among those that the reference checks."""
    rows = (exchanges(f"late {number}", "b") for number in itertools.count())
    render = chat.tokenizer.apply_chat_template
    return next(row for row in rows if encoder.is_sampled(render(row["messages"], tokenize=False)))


def test_a_fast_tokenizer_that_differs_at_load_is_not_used(monkeypatch):
    spoil(monkeypatch, when="")
    assert not encoder.Encoder(describe(tokenizers.bytewise("")), allow_fast=True).is_fast


@pytest.mark.parametrize("on_disk", [False, True])
def test_one_that_differs_on_the_data_has_all_its_work_done_again(monkeypatch, caplog, tmp_path, on_disk):
    chat = ChatFormat(tokenizers.bytewise(models.template("smollm2")))
    rows = [exchanges("early", "b")] * 2500 + [exchanges("late", "b")] * 599 + [sampled_row(chat)]
    wanted = prepare(rows, chat)
    spoil(monkeypatch, when="late")
    corpus = prepare(rows, chat, out=tmp_path if on_disk else None)
    assert corpus.fingerprint == wanted.fingerprint
    assert corpus.report.tokenizers == {"tokenizers": 3100}
    assert "fast tokenizer differs" in caplog.text
    assert prepare(rows[:10], chat).report.tokenizers == {"fastokens": 10}  # the format remembers nothing


def test_a_single_row_on_which_it_differs_is_done_by_the_reference_every_time(monkeypatch, caplog):
    chat = ChatFormat(tokenizers.bytewise(models.template("smollm2")))
    row = sampled_row(chat)
    spoil(monkeypatch, when="late")
    for _ in range(2):
        assert encode(row, chat).tokens.tolist() == chat.tokenizer.apply_chat_template(row["messages"])["input_ids"]
    assert caplog.text.count("fast tokenizer differs") == 2
