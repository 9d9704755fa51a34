"""Prompts and examples, against transformers' `apply_chat_template`."""

import dataclasses
import json
import pickle

import numpy as np
import pytest
import torch
from tokenizers import pre_tokenizers

import turnpack
from tests.support.models import template
from tests.support.rollouts import ASKED, TOOLS, call, ids_of, results, trained
from tests.support.tokenizers import TOOLS_LAST, bytewise, custom, merging, sentencepiece, stock
from turnpack import ChatFormat, DataError, Rollout, TemplateError

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
THOUGHT = "<think>\nHm.\n</think>\n\n"
AGAIN = [{"role": "user", "content": "And tomorrow?"}]


def reference(chat, rollout, tools=TOOLS):
    return chat.tokenizer.apply_chat_template(rollout.messages, tools=tools, add_generation_prompt=True)["input_ids"]


def after(text, chat=None, **options):
    chat = chat or stock("qwen3")
    return Rollout(chat, ASKED, tools=TOOLS).with_sample(ids_of(chat, text + "<|im_end|>"), **options)


@pytest.mark.parametrize("tokenizer", [merging, sentencepiece, lambda source: sentencepiece(source, rstrip=True)])
def test_a_prompt_has_the_ids_of_the_whole_text_under_any_tokenizer(tokenizer):
    chat = ChatFormat(tokenizer(template("qwen3")))
    rollout = Rollout(chat, ASKED, tools=TOOLS)
    for text in [CALL, CALL, "Six.", CALL, "Seven.", "Eight."]:
        prompt = chat.tokenizer.apply_chat_template(
            rollout.messages, tools=TOOLS, add_generation_prompt=True, tokenize=False
        )
        rollout = rollout.with_sample(ids_of(chat, prompt + THOUGHT + text + "<|im_end|>")[len(rollout.prompt_ids) :])
        rollout = rollout.with_messages(results(rollout, " red again") if text == CALL else AGAIN)
        assert rollout.prompt_ids == reference(chat, rollout)
    assert len(rollout.examples()) == 3  # each question drops the reasoning before it


def test_the_space_that_sentencepiece_puts_after_a_special_token_is_no_part_of_an_answer():
    tokenizer = sentencepiece(TOOLS_LAST)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always", split=False)
    chat = ChatFormat(tokenizer)
    rollout = Rollout(chat, ASKED).with_sample(ids_of(chat, "red</s>")).with_messages(AGAIN)
    assert (rollout.messages[1]["content"], rollout.prompt_ids) == ("red", reference(chat, rollout, None))


def chatml(message):
    return custom(
        "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}" + message + "{% for call in m.tool_calls %}"
        "<do>{{ call.function | tojson }}</do>{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant {% endif %}"
    )


CHATML = "Six.<|end|>", "<do>{call}</do><|end|>"


@pytest.mark.parametrize(
    ("chat", "samples"),
    [
        (lambda: custom(TOOLS_LAST), ("Six.</s>", "[CALL]own{turn:06} {call}</s>")),
        (lambda: chatml("{{ loop.index if m.role == 'tool' }} {{ m.content }}"), CHATML),
        (lambda: chatml(" {{ 'gone' if m.role == 'tool' and loop.revindex > 7 else m.content }}"), CHATML),
    ],
    ids=["moves the tools", "counts the messages", "forgets old results"],
)
def test_a_prompt_that_depends_on_old_turns_is_the_templates(chat, samples):
    chat = chat()
    rollout = Rollout(chat, ASKED, tools=TOOLS)
    for turn in range(14):
        said, called = (text.format(turn=turn, call=json.dumps(call(days=turn)["function"])) for text in samples)
        rollout = rollout.with_sample(ids_of(chat, called if turn % 5 < 3 else said))
        rollout = rollout.with_messages(results(rollout) if turn % 5 < 3 else AGAIN)
        assert rollout.prompt_ids == reference(chat, rollout)


def test_a_turn_renders_only_the_last_few_messages():
    counts = []

    def write(messages, *, tools=None, add_generation_prompt=False, **_):
        counts.append(len(messages))
        text = "".join(f"<|start|>{m['role']}\n{m['content']}<|end|>" for m in messages)
        return text + "<|start|>assistant\n" * add_generation_prompt

    chat = ChatFormat(bytewise("<|start|> <|end|>"), template=write)
    rollout, sample = Rollout(chat, ASKED), ids_of(chat, "Six.<|end|>")
    for turn in range(60):
        counts *= turn != 5
        rollout = rollout.with_sample(sample).with_messages(AGAIN)
    assert max(counts) == 5
    assert chat.tokenizer.decode(rollout.prompt_ids) == write(rollout.messages, add_generation_prompt=True)
    assert len(rollout.examples()) == 1


@pytest.mark.parametrize("text", [THOUGHT + CALL.replace(" ", ""), CALL.replace("\n", " "), THOUGHT + "<tool_call>{"])
def test_a_sample_stays_as_it_was_sampled(text):
    chat = ChatFormat(merging(template("qwen3")))
    start = Rollout(chat, ASKED, tools=TOOLS)
    tokens = [chat.tokenizer.decode([token]) for token in ids_of(chat, text + "<|im_end|>")]
    ids = [one for token in tokens for part in ([token] if token[0] == "<" else token) for one in ids_of(chat, part)]
    later = start.with_sample(ids).with_messages([{"role": "tool", "content": "Six."}])
    glue = "\n<|im_start|>user\n<tool_response>\nSix.\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert later.prompt_ids == start.prompt_ids + ids + ids_of(chat, glue)


def test_a_truncated_answer_trains_no_stop_though_the_next_prompt_has_one():
    chat = stock("qwen2_5")
    start, ids = Rollout(chat, ASKED), ids_of(chat, "At si")
    later = start.with_sample(ids).with_messages(AGAIN)
    assert later.prompt_ids == reference(chat, later, None)
    last = ids_of(chat, "Seven.<|im_end|>")
    (example,) = later.with_sample(last[:2]).with_sample(last[2:]).examples()
    assert trained([example]) == [(start.prompt_ids, ids), (later.prompt_ids, last)]


@pytest.mark.parametrize("content", ["a<|im_end|>b", [{"type": "text", "text": "a<|im_end|>b"}], {"a": "<|im_end|>"}])
def test_a_result_that_spells_a_special_token_stays_text(content):
    chat, rollout = stock("qwen3"), after(THOUGHT + CALL)
    for _ in range(3):
        rollout = rollout.with_messages(results(rollout, content)).with_sample(
            ids_of(chat, THOUGHT + CALL + "<|im_end|>")
        )
    rollout = rollout.with_messages(results(rollout) + AGAIN)  # which rewrites them all
    text = chat.tokenizer.decode(rollout.prompt_ids)
    assert (
        rollout.prompt_ids.count(rollout.stop_ids[0]) == text.count("<|im_start|>") - 1 == text.count("<|im_end|>") - 3
    )


def test_results_find_their_calls_in_any_order_and_one_at_a_time():
    rollout = after(THOUGHT + CALL + "\n" + CALL)
    first, second = (own | {"content": text} for own, text in zip(results(rollout), "ab", strict=True))
    whole, parts = rollout.with_messages([first, second]), rollout.with_messages([second]).with_messages([first])
    assert parts.messages == whole.messages
    assert parts.prompt_ids == whole.prompt_ids == reference(stock("qwen3"), whole)
    assert len(parts.with_sample([7]).examples()) == 1


def test_examples_have_logprobs_and_extras_and_are_packed_with_shared_prefixes():
    chat, ids = stock("qwen3"), ids_of(stock("qwen3"), THOUGHT + CALL + "<|im_end|>")
    asked = after(THOUGHT + CALL, logprobs=np.full(len(ids), -0.5))
    asked = asked.with_messages(results(asked))
    group = [asked.with_sample(np.array([token, ids[-1]]), logprobs=[-1, -2]) for token in ids_of(chat, "67")]
    examples = [example for at, rollout in enumerate(group) for example in rollout.examples(advantage=at - 0.5)]

    (batch,) = turnpack.batches(
        turnpack.Corpus.from_examples(examples), seq_len=8192, global_batch_size=1, shuffle=False
    )
    is_trained = batch["loss_weights"] > 0
    assert batch["logprobs"][is_trained].tolist() == ([-0.5] * len(ids) + [-1, -2]) * 2
    assert sorted(set(batch["advantage"][is_trained].tolist())) == [-0.5, 0.5]
    assert (
        len(turnpack.pack(turnpack.Corpus.from_examples(examples), seq_len=len(examples[0]) + 200, share_prefixes=True))
        == 1
    )


def test_a_rollout_is_frozen_and_pickles():
    given = [{"role": "user", "content": "Hi"}]
    start = Rollout(stock("qwen3"), given, tools=TOOLS)
    prompt, rollout = start.prompt_ids, start.with_sample(ids_of(stock("qwen3"), THOUGHT + CALL + "<|im_end|>"))
    copy = pickle.loads(pickle.dumps(rollout))
    given[0]["content"] = rollout.messages[0]["content"] = "Changed"
    start.prompt_ids.tolist().clear()
    assert (start.prompt_ids, start.status, len(start.messages), start.examples()) == (prompt, None, 1, ())
    ours, theirs = (one.with_messages(results(one)) for one in (rollout, copy))
    assert (ours.prompt_ids, ours.examples()) == (theirs.prompt_ids, theirs.examples())
    with pytest.raises(dataclasses.FrozenInstanceError):
        start.status = "complete"


def test_prompt_ids_serve_where_a_list_would():
    chat, rollout = stock("qwen3"), after("Six.")
    prompt, ids = rollout.prompt_ids, rollout.examples()[0].tokens.tolist()
    assert ids == prompt == pickle.loads(pickle.dumps(prompt)) == np.asarray(prompt).tolist()
    assert (len(prompt), prompt[-2:], prompt + [7], [7] + prompt) == (len(ids), ids[-2:], [*ids, 7], [7, *ids])  # noqa: RUF005
    assert torch.tensor([prompt]).tolist() == [ids]
    assert chat.tokenizer.decode(prompt) == chat.tokenizer.decode(ids)
    assert turnpack.encode({"prompt_ids": prompt, "completion_ids": [7]}, chat).tokens.tolist() == [*ids, 7]


def test_the_formats_settings_hold_for_every_prompt():
    chat = ChatFormat(bytewise(template("qwen3")), template_kwargs={"enable_thinking": False})
    rollout = Rollout(chat, ASKED).with_sample(ids_of(chat, "Six.<|im_end|>")).with_messages(AGAIN)
    options = {"add_generation_prompt": True, "enable_thinking": False}
    assert rollout.prompt_ids == chat.tokenizer.apply_chat_template(rollout.messages, **options)["input_ids"]
    assert rollout.messages[1] == {"role": "assistant", "content": "Six."}


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda: after("Six.", logprobs=[0.0]), ValueError, "5 ids but 1 logprobs"),
        (lambda: after("Six.").with_sample([7]), ValueError, "has ended"),
        (lambda: after("", logprobs=[0.0]).with_messages(AGAIN).with_sample([7]).examples(), ValueError, "Only some"),
        (lambda: after("Six.").with_messages(AGAIN[0]), DataError, "a list"),
        (lambda: after(CALL).with_messages([{"role": "tool", "content": "a"}] * 2), DataError, "call"),
        (
            lambda: after("Six.").with_messages([{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]),
            DataError,
            "media",
        ),
        (lambda: Rollout(stock("gemma"), [{"role": "system", "content": "Hi"}, *ASKED]), TemplateError, "fold_system"),
        (
            lambda: Rollout(stock("phi3"), ASKED).with_sample([7]).with_messages([{"role": "tool", "content": "a"}]),
            TemplateError,
            "message 2: The template leaves out this tool message",
        ),
    ],
)
def test_what_would_be_lost_is_refused(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse()
