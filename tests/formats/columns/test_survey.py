"""A field that could change what is learnt is refused by its values, whatever its name."""

import json

import pytest

from tests.formats.samples import PNG, A, U, advised, call, calling, jsonl, text, tool
from tests.support.models import chat
from turnpack import DataError, Mask, Normalize, Render, Tokenize, chain, encode, prepare, source

QA = {"question": "Who keeps the light?", "answer": "Mara."}
CHAT = {"messages": [U | {"content": QA["question"]}, A | {"content": QA["answer"]}]}
IDS = {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}
PASSAGE = "Mara keeps the lighthouse."
NAMES = ["Ann Lee", "Bo Ek"]
IN_ONE_ROW = {
    "a passage": QA | {"Textstelle": PASSAGE},
    "a passage without spaces": QA | {"背景": "玛拉看守着灯塔。"},
    "a passage without a full stop": QA | {"x": "Mara has the key"},
    "a passage called text": QA | {"text": PASSAGE},
    "a passage that seems set aside": QA | {"original_text": PASSAGE},
    "a long passage under a harmless name": QA | {"source": PASSAGE * 9},
    "a passage that holds the answer, under a harmless name": QA | {"source": PASSAGE},
    "a passage that an answer rewords, under a harmless name": QA
    | {"answer": "Old Mara, the lighthouse keeper.", "topic": "Old Mara keeps the lighthouse."},
    "a passage called info": QA | {"info": PASSAGE},
    "an instruction called task": {"task": "Translate into French.", "input": "dog", "output": "chien"},
    "a passage beside messages": CHAT | {"contexte": PASSAGE},
    "code": QA | {"x": "def f(x):\n    return x"},
    "a formula": QA | {"x": "x^2+3x-4"},
    "an answer outside the messages": {"messages": [U, A, U], "antwort": "So it is."},
    "lettered choices in one text": QA | {"answer": "It is the second.", "opts": "A) oak B) cod"},
    "names as choices": QA | {"answer": "From what the story tells of them both, it must be (B).", "x": NAMES},
    "passages": QA | {"retrieved": [{"title": "Light", "body": PASSAGE}]},
    "choices": QA | {"choices": ["Oak", "Cod", "Elm"]},
    "choices as JSON text": QA | {"answer": "b", "варианты": '["дуб", "треска"]'},
    "choices as pandas writes them": QA | {"answer": "B", "opts": "['Oak', 'Cod']"},
    "choices by letter": QA | {"answer": "B", "opts": {"A": "Oak", "B": "Cod"}},
    "a second answer": QA | {"response": "Ann"},
    "a second question": {"prompt": "Translate", "input": "dog", "output": "chien"},
    "a second list of messages": CHAT | {"conversations": [U, A]},
    "a second system prompt": {"messages": [{"role": "system", "content": "S"}, U, A], "system": "Other"},
    "reasoning": QA | {"Complex_CoT": "First the keeper is found, and then she is named."},
    "a mask on messages": CHAT | {"maske": [0, 1]},
    "a mask on ids": IDS | {"keep_ids": [0, 0, 1]},
    "a mask on ids beside text": CHAT | {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
    "an image": QA | {"foto": "plum.PNG"},
    "tools": CHAT | {"specs": json.dumps([tool("tide")])},
    "a negative advantage on ids": IDS | {"advantage": -1},
    "a label of 0": QA | {"label": 0},
    "a passage in metadata": QA | {"metadata": {"quelle": "web", "Textstelle": PASSAGE}},
    "choices in metadata": QA | {"answer": "B", "meta": json.dumps({"opts": ["Oak", "Cod"]})},
    "a context that is no text": {"prompt": "Q", "response": "A", "model": "m", "done": True, "context": [5, 6]},
    "a false verdict": CHAT | {"is_correct": False},
}
ACROSS_ROWS = {
    "flags": [True, True, False],
    "flags as numbers": [1, 0, 1],
    "flags from a spreadsheet": ["TRUE", "FALSE", "TRUE"],
    "flags in words": ["ja", "nein", "ja"],
    "a flag in some rows": [None, True, None],
    "ratings": [5, 1, 4],
    "ratings that go up": [1, 2, 3, 4, 5],
    "percentages": [95, 12, 80],
    "points out of 1,000": [950, 120, 870],
    "ratings that cross 1,000": [850 + n * 97 % 550 for n in range(30)],
    "ratings round a middle": [1500 + (n * 7 % 31 - 15) ** 3 // 9 + n for n in range(31)],
    "stars": ["4 stars", "1 star"],
    "scores in words": ["4 out of 5", "1 out of 5"],
    "a cross in some rows": ["", "x", ""],
    "a verdict in some rows": ["", "spam", ""],
    "other stop reasons": ["eos_token", "limit"],
    "a status that says it": ["STATUS_FINAL", "STATUS_TRUNCATED_FINAL"],
    "parts with an inflection": ["обучающая", "тестовая"],
    "votes": [12, -340, 5600],
    "scores": [0.9, 0.1, 0.5],
    "scores with a comma": ["0,9", "0,1"],
    "scores with gaps": ["1", "n/a", "0"],
    "scores out of five": ["4/5", "1/5"],
    "scores with a percent sign": ["90%", "15%"],
    "a word and its negation": ["верно", "неверно"],
    "signs": ["👍", "👎"],
    "stop reasons": ["stop", "length"],
    "parts with a suffix": ["train_sft", "test_sft"],
    "verdicts": ["passed", "failed"],
    "any word beside one of approval": ["good", "garbled", "good"],
    "verdicts within a phrase": ["auto_approved", "needs_rewrite"],
    "a word and its Latin negation": ["pertinente", "impertinente"],
    "held-out rows": ["train", "train", "test"],
    "held-out rows alone are marked": ["", "holdout", ""],
}


def refusal(function, *arguments, **options):
    with pytest.raises(DataError) as caught:
        function(*arguments, **options)
    assert caught.value.reason == "unused field"
    assert f"ignore={caught.value.fix['ignore']}" in str(caught.value)
    return caught.value


@pytest.mark.parametrize("case", IN_ONE_ROW)
def test_what_one_row_shows_is_refused_everywhere_until_it_is_named(case):
    row = IN_ONE_ROW[case]
    fix = refusal(prepare, [row], chat(), on_error="skip").fix
    assert refusal(encode, row, chat()).fix == refusal(Normalize(on_error="skip"), row).fix == fix
    assert refusal(Render(chat()), row).fix == fix

    name = fix["ignore"][0].partition(".")[0]
    expected = encode({key: cell for key, cell in row.items() if key != name}, chat())
    corpus, lazy = (
        prepare([row], chat(), **fix),
        chain(Normalize(**fix), dict, Render(chat()), Tokenize(chat()), Mask()),
    )
    assert corpus[0] == encode(row, chat(), **fix) == lazy(row) == expected
    assert name in str(corpus.report)


@pytest.mark.parametrize("case", ACROSS_ROWS)
@pytest.mark.parametrize("place", ["column", "review", "metadata", "message", "part"])
def test_what_differs_between_rows_is_refused_wherever_it_stands(case, place):
    shapes = {
        place: lambda value: CHAT | ({} if value in (None, "") else {place: {"评价": value}}),
        "column": lambda value: QA | {"评价": value},
        "message": lambda value: {"messages": [U, A | {"评价": value}]},
        "part": lambda value: {"messages": [U, A | {"content": [text("A", 评价=value)]}]},
    }
    rows = list(map(shapes[place], ACROSS_ROWS[case]))
    fix = refusal(prepare, rows, chat()).fix
    assert fix == {"ignore": [f"{place}.评价" if place in ("review", "metadata") else "评价"]}
    assert len(prepare(rows, chat(), **fix)) == len([encode(row, chat()) for row in rows]) == len(rows)


@pytest.mark.parametrize("name", ["nützlich", "total_reward", "pass_rate", "is_test_user"])
def test_a_name_that_only_resembles_a_counts_is_judged(name):
    assert refusal(prepare, [QA | {name: value} for value in (1, 0)], chat()).fix == {"ignore": [name]}


@pytest.mark.parametrize(
    ("shape", "values", "name"),
    [
        (lambda value: CHAT | {"quality_class": value}, ["good", "bad"], "quality_class"),
        (lambda value: {"messages": [U, A | {"metadata": {"note": value}}]}, [5, 1], "metadata.note"),
        (lambda value: QA | {"details": {"finish_reason": value}}, ["length"] * 2, "details.finish_reason"),
        (
            lambda value: CHAT | {"raw": {"choices": [{"finish_reason": value}]}},
            ["stop", "length"],
            "raw.choices.finish_reason",
        ),
    ],
)
def test_a_mark_is_found_under_a_harmless_name_and_within_an_object(shape, values, name):
    rows = list(map(shape, values))
    assert refusal(prepare, rows, chat()).fix == {"ignore": [name]}
    assert len(prepare(rows, chat(), ignore=[name])) == 2


@pytest.mark.parametrize("said", ["{}", "the {} is out"])
def test_a_short_text_that_is_new_in_each_row_is_no_category(said):
    words = [first + last for first in "bcdfg" for last in ("at", "ot", "ut", "it", "et")]
    rows = [{"question": "Translate.", "answer": word.upper() * 2, "satz": said.format(word)} for word in words]
    error = refusal(prepare, rows, chat())
    assert prepare(rows, chat(), **advised(error))[0] == encode(
        rows[0] | {"satz": "", "context": rows[0]["satz"]}, chat()
    )
    assert len(prepare(rows[:5] * 5, chat())) == 25


def test_texts_with_their_speakers_are_no_documents():
    rows = [{"wer": speaker, "text": "Hello there."} for speaker in ("customer", "agent")]
    assert "group_by=" in str(refusal(prepare, rows, chat()))


def test_options_in_a_column_each_are_refused():
    row = {"id": 1, "question": "Which is a fish?", "A": "Oak", "B": "Cod", "answer": "B"}
    assert refusal(prepare, [row], chat()).fix == refusal(encode, row, chat()).fix == {"ignore": ["A", "B"]}


def test_one_refusal_lists_all_fields_with_a_sample_and_keeps_the_names_that_were_given(write):
    rows = [QA | {"id": n, "passage": PASSAGE, "ok": n != 2, "score": n / 2, "old": PASSAGE} for n in range(4)]
    error = refusal(prepare, write("rows.jsonl", jsonl(rows)), chat(), ignore=["old"])
    assert error.fix == {"ignore": ["old", "passage", "ok", "score"]}
    assert all(sample in str(error) for sample in ("rows.jsonl, line 1", repr(PASSAGE), "True, False", "0.0, 0.5"))


@pytest.mark.parametrize(
    ("rows", "right"),
    [
        ([QA | {"passage": PASSAGE}], [QA | {"context": PASSAGE}]),
        ([CHAT | {"apis": [tool("tide")]}], [CHAT | {"tools": [tool("tide")]}]),
        ([CHAT | {"share": share} for share in (2, 0.5)], [CHAT | {"weight": share} for share in (2, 0.5)]),
        ([CHAT | {"end": end} for end in ("length", "stop")], [CHAT | {"finish_reason": "length"}, CHAT]),
        ([CHAT | {"ok": flag} for flag in (True, False)], [CHAT]),
    ],
)
def test_following_the_advice_uses_the_column(rows, right):
    model = chat(template_name="qwen2_5")
    assert list(prepare(rows, model, **advised(refusal(prepare, rows, model)))) == list(prepare(right, model))


def test_a_list_on_ids_can_become_an_extra_or_a_mask():
    error = refusal(prepare, rows := [IDS | {"keep": [0, 0, 1]}], chat())
    assert prepare(rows, chat(), **advised(error, 0))[0].extras["keep"].tolist() == [0, 0, 1]
    assert prepare(rows, chat(), **advised(error, 1))[0].weights.tolist() == [0, 0, 1]


def test_the_advice_for_an_image_attaches_it():
    row = {"question": "<image>", "answer": "A", "photo": {"bytes": PNG}}
    made = Normalize()(source([row], **advised(refusal(Normalize(), row)))[0])
    assert made["messages"] == Normalize()({"question": "<image>", "answer": "A", "image": PNG})["messages"]


def by_score(row):
    return row if row["score"] > 1 else None


def test_a_column_that_a_step_a_maker_an_extra_or_a_renaming_takes_is_taken():
    rows = [QA | {"score": n / 2} for n in range(5)]
    for options in {"steps": [by_score]}, {"maker": by_score}, {"steps": [lambda row: [by_score(row)], dict]}:
        assert [example.origin.columns for example in prepare(rows, chat(), **options)] == [
            {"score": 1.5},
            {"score": 2},
        ]
    for options in {"extras": ["score"]}, {"columns": {"original_score": "score"}}:
        assert len(prepare(rows, chat(), **options)) == 5
    for options in {"steps": [lambda row: row]}, {"maker": lambda row: row | {"answer": row["answer"].upper()}}:
        assert refusal(prepare, rows, chat(), **options).fix == {"ignore": ["score"]}


def test_a_step_may_move_a_passage_choose_by_a_label_and_add_a_score():
    def with_passage(row):
        row["messages"][0]["content"] += f" {row['passage']}"
        return row | {"rank": len(row["passage"]) / 7} if row["label"] else None

    rows = [QA | {"passage": PASSAGE * n, "label": n != 2} for n in (1, 2, 3)]
    assert len(prepare(rows, chat(), steps=[with_passage])) == 2


@pytest.mark.parametrize(("turning", "workers"), [(1, 1), (1000, 1), (1024, 2), (1099, 1)])
def test_the_result_depends_neither_on_where_a_flag_turns_nor_on_the_workers(write, tmp_path, turning, workers):
    rows = [{"text": "A", "ok": n < turning} | ({"late": True} if n >= turning else {}) for n in range(1100)]
    path = write("rows.jsonl", jsonl(rows))
    for out in None, tmp_path / "out", tmp_path / "out":
        error = refusal(prepare, path, chat(), workers=workers, out=out)
        assert (error.fix, error.origin.row) == ({"ignore": ["ok", "late"]}, turning)


def test_a_flag_that_one_file_has_throughout_is_no_flag_that_differs(write):
    files = [write("a.jsonl", jsonl([QA | {"synthetic": True}] * 2)), write("b.jsonl", jsonl([QA] * 2))]
    assert len(prepare(files, chat())) == 4


def test_the_refusal_comes_long_before_the_end_of_the_data():
    rows = ({"text": "A", "ok": n % 2} for n in range(10**9))
    refusal(prepare, rows, chat())
    assert next(rows)


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        (A | {"content": [text("A", lang="en")]}, "unused part key 'lang'"),
        (A | {"text": "B"}, "unused message key 'text'"),
        (A | {"sent_at": "2024-03-01"}, "unused message key 'sent_at'"),
        (calling({"function": {"name": "tide", "arguments": {}, "why": "x"}}), "unused call key 'why'"),
    ],
)
def test_a_harmless_key_is_counted_under_its_name(message, kind):
    row = {"messages": [U, message], "tools": [tool("tide")]}
    assert list(prepare([row], chat(template_name="qwen2_5")).report.notes) == [kind]


def test_a_key_that_numbers_the_messages_is_no_score():
    rows = [{"messages": [said | {"platz": n} for n, said in enumerate([U, A] * count)]} for count in (1, 2)]
    assert list(prepare(rows, chat()).report.notes) == ["unused message key 'platz'"]


def test_nulls_and_repeats_within_a_message_say_nothing():
    asking = calling({"id": "c", "index": 0, "extra": None} | call("tide")) | {"from": "gpt", "value": "A"}
    row = {"messages": [U, asking | {"content": "A"}], "tools": [tool("tide")], "note": None, "tags": []}
    assert not prepare([row], chat(template_name="qwen2_5")).report.notes
