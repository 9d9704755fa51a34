"""What a template or a vocabulary would lose of a row is refused by every way in, until `ignore=` names it."""

import json

import pytest

import turnpack
from tests.support import models
from tests.support.masks import TOOLS, answer, calling, exchanges, result, row, system, text_of, trained, user
from tests.support.tokenizers import bytewise, custom, stock
from turnpack import ChatFormat, Corpus, DataError, Mask, Normalize, Render, TemplateError, Tokenize, encode, prepare

LOOP = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
THOUGHT = row(user("a"), answer("b", reasoning_content="why"))
TWO_THOUGHTS = row(*THOUGHT["messages"], user("c"), answer("d", reasoning_content="because"))


def lazily(given, chat, train_on="assistant", **options):
    steps = turnpack.chain(Normalize(), Render(chat, **options), Tokenize(chat), Mask(train_on))
    alone = steps(given)
    made = turnpack.batches(turnpack.source([given]).map(steps), seq_len=2048, global_batch_size=1, packing="in_batch")
    assert made[0]["targets"][0, : len(alone) - 1].tolist() == alone.tokens[1:].tolist()
    return alone


def prepared(given, chat, **options):
    (example,) = prepare([given], chat, **options)
    return example


WAYS = pytest.mark.parametrize("way", [prepared, encode, lazily])


@WAYS
@pytest.mark.parametrize(
    ("given", "template", "name"),
    [
        (THOUGHT, "qwen2_5", "reasoning"),
        (exchanges("a", "b", tools=TOOLS), "llama3", "tools"),
        (exchanges("a", "b", documents=[{"text": "The tide is low."}]), "qwen3", "documents"),
        (exchanges("a", "b", reasoning_effort="high"), "gptoss", "reasoning_effort"),
        (exchanges("a", "b", chat_template_kwargs={"enable_thinkng": False}), "qwen3", "enable_thinkng"),
        (exchanges("a", "b", chat_template_kwargs={"thinking": False}), "qwen3", "thinking"),
        (exchanges("a", "b", chat_template_kwargs={"house_rules": "Be brief."}), "qwen2_5", "house_rules"),
    ],
)
def test_what_the_template_does_not_show_is_refused_until_it_is_named(way, given, template, name):
    with pytest.raises(TemplateError, match=rf"ignore=\['{name}'\]"):
        way(given, stock(template))
    with pytest.raises(TemplateError, match=name):
        way(given, stock(template), ignore=["another"])
    assert way(given, stock(template), ignore=[name]) == encode(exchanges("a", "b"), stock(template))


def test_all_losses_are_named_at_once_and_then_counted_without_a_warning(caplog):
    given, chat = THOUGHT | {"tools": TOOLS}, stock("llama3")
    with pytest.raises(TemplateError, match=r"row 0: .*ignore=\['reasoning', 'tools'\]"):
        prepare([given], chat)
    notes = prepare([given] * 2, chat, ignore=["tools", "reasoning"]).report.notes
    assert {kind: note.count for kind, note in notes.items()} == {"reasoning not shown": 2, "tools not shown": 2}
    assert not caplog.text


def test_a_row_with_a_loss_can_be_skipped_like_any_bad_row():
    report = prepare([THOUGHT, exchanges("a", "b")], stock("qwen2_5"), on_error="skip").report
    assert (report.examples, list(report.dropped)) == (1, ["reasoning not shown"])


@WAYS
def test_the_reasoning_of_an_answer_that_is_not_trained_is_no_loss(way):
    chat, later = stock("qwen2_5"), [user("c"), answer("d")]
    assert trained(way(row(*THOUGHT["messages"], *later), chat, train_on="last"), chat) == ["d<|im_end|>"]
    muted = row(user("a"), answer("b", reasoning_content="why", weight=0), *later)
    assert trained(way(muted, chat), chat) == ["d<|im_end|>"]


def test_tools_and_documents_that_the_messages_hold_already_are_no_loss():
    declared = row(system(f"You have {json.dumps(TOOLS, indent=1)}"), user("a"), answer("b"), tools=TOOLS)
    quoted = exchanges("The tide is low. Is it?", "Yes.", documents=[{"title": "t", "text": "The tide is low."}])
    assert prepare([declared, quoted], stock("llama3")).report.notes == {}


def test_a_rows_setting_for_another_template_is_only_counted():
    report = prepare([exchanges("a", "b", enable_thinking=False)], stock("llama3_1")).report
    assert list(report.notes) == ["unused template variable 'enable_thinking'"]


@pytest.mark.parametrize(("template", "advice"), [("qwen3", "it reads 'enable_thinking'"), ("qwen2_5", "leave it out")])
def test_a_format_refuses_a_variable_that_its_template_never_reads(template, advice):
    with pytest.raises(ValueError, match=f"never reads the variable 'enable_thinkng'.*{advice}"):
        ChatFormat(bytewise(models.template(template)), template_kwargs={"enable_thinkng": False})


def test_encode_refuses_a_row_that_needs_several_examples_unless_it_is_to_be_as_rendered():
    chat = stock("qwen3")
    with pytest.raises(TemplateError, match=r"needs 2 examples.*history='as_rendered'"):
        encode(TWO_THOUGHTS, chat)
    wanted = chat.tokenizer.apply_chat_template(TWO_THOUGHTS["messages"])["input_ids"]
    assert encode(TWO_THOUGHTS, chat, history="as_rendered").tokens.tolist() == wanted


@pytest.mark.parametrize("way", [encode, lazily])
def test_a_row_of_which_prepare_makes_one_example_gives_that(way):
    chat, unanswered = stock("qwen3"), row(*THOUGHT["messages"], user("c"))
    assert way(TWO_THOUGHTS, chat, train_on="last") == prepared(TWO_THOUGHTS, chat, train_on="last")
    assert way(unanswered, chat) == prepared(unanswered, chat) == encode(THOUGHT, chat)


@WAYS
def test_training_on_all_tokens_does_not_lose_earlier_reasoning_in_silence(way):
    chat = stock("qwen3")
    with pytest.raises(TemplateError, match=r"train_on='all'.*ignore=\['reasoning'\]"):
        way(TWO_THOUGHTS, chat, train_on="all")
    assert way(TWO_THOUGHTS, chat, train_on="all", ignore="reasoning").weights[1:].all()


@WAYS
@pytest.mark.parametrize(
    ("model", "text", "piece"),
    [
        (models.SMOLLM, "b\x04c", r"\\x04"),
        ("google-t5/t5-small", "Say 你好.", "你"),
        ("google-t5/t5-small", "f{x}", "{"),
    ],
)
def test_characters_that_the_vocabulary_lacks_are_refused_until_they_are_named(way, model, text, piece):
    chat, given = ChatFormat(models.tokenizer(model)), {"prompt": "Say it: ", "completion": text}
    with pytest.raises(TemplateError, match=rf"no token for '{piece}.*ignore=\['characters'\]"):
        way(given, chat)
    ids = chat.tokenizer("Say it: " + text, add_special_tokens=False)["input_ids"]
    assert way(given, chat, ignore="characters").tokens.tolist() == [*ids, chat.tokenizer.eos_token_id]
    assert way({"prompt": "Say it: ", "completion": "Café,\tno. 7"}, chat).weights.any()


@WAYS
@pytest.mark.parametrize(
    "given",
    [
        {"text": "<|im_start|>user\nHi<|im_end|>\n"},
        {"text": "One tale.<|endoftext|>Another."},
        {"text": "One tale.\n<|endoftext|>\nAnother."},
        {"prompt": "<|im_start|>user\nHi", "completion": " there"},
    ],
)
def test_text_that_is_already_formatted_is_refused_and_both_ways_out_work(way, given):
    tokenizer = models.tokenizer(models.SMOLLM)
    with pytest.raises(DataError, match=r"allow_special=True.*as_text="):
        way(given, models.chat())
    as_tokens = way(given, models.chat(allow_special=True)).tokens.tolist()
    assert as_tokens == tokenizer("".join(given.values()).removesuffix("<|im_end|>\n") + "<|im_end|>")["input_ids"]
    as_text = way(given, models.chat(as_text=("<|im_start|>", "<|im_end|>", "<|endoftext|>"))).tokens
    assert not set(as_text[:-1].tolist()) & set(tokenizer.all_special_ids)


@pytest.mark.parametrize("text", ["A turn opens with <|im_start|> and a role.", "It is `<|endoftext|>`, they say."])
def test_a_text_that_only_speaks_of_a_special_token_stays_text(text):
    chat = models.chat()
    example = prepared({"text": text}, chat)
    assert text_of(example, chat) == text + "<|im_end|>"
    assert not set(example.tokens[:-1].tolist()) & set(chat.tokenizer.all_special_ids)


@pytest.mark.parametrize(
    "given",
    [
        exchanges("a", ""),
        exchanges("a", " \n"),
        exchanges("a", [{"type": "text", "text": ""}]),
        row(user("a"), answer("", reasoning_content="why")),
        {"prompt": "a", "completion": ""},
    ],
)
def test_a_row_whose_answer_is_empty_is_dropped_and_counted(given):
    corpus = prepare([given, exchanges("a", "b")], stock("qwen2_5"), ignore="reasoning")
    assert (len(corpus), corpus.report.dropped["empty answer"].rows) == (1, (0,))
    with pytest.raises(DataError, match="answer is empty"):
        encode(given, stock("qwen2_5"), ignore="reasoning")


@WAYS
def test_an_empty_answer_among_others_is_only_context_and_a_call_is_not_empty(way):
    chat = custom(LOOP)
    assert trained(way(exchanges("a", "", "b", "c"), chat), chat) == ["<|assistant|>c</s>"]
    called = row(user("a"), calling({"port": "p"}), result("r"), answer(""), tools=TOOLS)
    (call,) = trained(way(called, stock("qwen2_5")), stock("qwen2_5"))
    assert call.startswith("<tool_call>")


def test_a_lazy_cut_is_counted_as_prepare_counts_it(caplog):
    chat, rows = custom(LOOP), [exchanges("a", "b")] * 9 + [exchanges("a", "b", "c", "d")]
    steps = turnpack.chain(Render(chat), Tokenize(chat), Mask(), turnpack.Truncate(40))
    lazy, eager = Corpus.from_examples(map(steps, rows)), prepare(rows, chat, max_len=40)
    assert list(lazy) == list(eager)
    assert lazy.report.cut["too long"].rows == eager.report.cut["too long"].rows == (9,)
    assert "Cut from 50 tokens to 25. prepare() counts" in caplog.text
