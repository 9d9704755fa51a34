"""Rows that are grouped give what the same chats give when each is written as one row."""

import csv
import datetime
import io
import json
import pickle
import random
import tracemalloc

import pandas as pd
import pytest

from tests.formats.samples import jsonl
from tests.support.tokenizers import stock
from turnpack import DataError, prepare, source

CHAT = stock("smollm2")
START = datetime.datetime(2024, 1, 12, 23, 52)
POSITIONS = {
    "turn": str,
    "Turn Number": lambda n: n // 2,  # a question and its answer share one
    "step": lambda n: f"step_{n}",
    "created_at": lambda n: (START + datetime.timedelta(minutes=n)).isoformat() + "Z",
    "timestamp": lambda n: 1_700_000_000 + (n + 1) // 2,  # an answer and the next question share one
    "sent_at": lambda n: f"{START + datetime.timedelta(minutes=n):%d/%m/%Y %H:%M}",
    "time": lambda n: f"{START + datetime.timedelta(minutes=n):%m/%d/%y %I:%M %p}",
    "message_id": lambda n: 2**60 + 7 * n,
    "顺序": lambda n: 10 * n,
}


def chats(count=12):
    return {
        f"c{chat}": [
            {"role": ["user", "assistant"][n % 2], "content": f"Text {n} of {chat}"} for n in range(2 + chat % 6 * 2)
        ]
        for chat in range(count)
    }


def table(wanted, **columns):
    return [
        {"chat_id": key, **message, **{name: cell(n) for name, cell in columns.items()}}
        for key, messages in wanted.items()
        for n, message in enumerate(messages)
    ]


def as_csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def said(rows):
    return {row["chat_id"]: [{name: m[name] for name in ("role", "content")} for m in row["messages"]] for row in rows}


def shuffled(rows):
    return random.Random(0).sample(rows, len(rows))


@pytest.mark.parametrize("column", POSITIONS)
def test_a_position_or_a_time_orders_shuffled_rows_across_files(write, tmp_path, column):
    rows = shuffled(table(chats(), **{column: POSITIONS[column]}, stars=lambda n: n * 7 % 5))
    write("a.csv", as_csv(rows[:30]))
    write("b.jsonl", jsonl(rows[30:]))
    assert said(source(tmp_path, group_by="chat_id")) == chats()


def test_without_one_the_files_order_holds_and_a_number_that_is_no_position_changes_nothing():
    rows = table(chats(), left=lambda n: -n)
    rows.sort(key=lambda row: -row["left"])  # all chats go on side by side
    assert said(source(rows, group_by="chat_id")) == chats()


def test_rows_whose_order_cannot_be_told_are_refused_unless_each_file_has_its_own_chats(write, tmp_path):
    for name in "ab":
        write(f"{name}.csv", as_csv(table(chats(3), turn=str)))
    with pytest.raises(DataError, match=r"a\.csv, line 2: .*same 'turn'.*'file'.*chat_id='c0'.*b\.csv, line 3"):
        source(tmp_path, group_by="chat_id")[0]
    assert len(source(tmp_path, group_by=["file", "chat_id"])) == 6


def test_each_field_goes_to_its_message_or_to_the_chat(write):
    text = "Chat ID,Sender,Message,weight,system,lang,rating\n7,user,Hi,1,Be brief.,en,\n7,bot,Hi,1,,en,5\n"
    assert list(source(write("a.csv", text), group_by="chat_id")) == [
        {
            "messages": [
                {"role": "user", "content": "Hi", "weight": "1"},
                {"role": "bot", "content": "Hi", "weight": "1", "rating": "5"},
            ],
            "Chat ID": "7",
            "system": "Be brief.",
            "lang": "en",
        }
    ]


def test_columns_names_the_role_and_the_text():
    rows = [{"chat_id": row["chat_id"], "wer": row["role"], "was": row["content"]} for row in table(chats())]
    assert said(source(rows, group_by="chat_id", columns={"role": "wer", "content": "was"})) == chats()
    with pytest.raises(DataError, match="columns= names 'who'"):
        source(rows, group_by="chat_id", columns={"role": "who", "content": "was"})


def test_rows_that_are_each_a_question_and_its_answer_become_one_chat():
    rows = [
        {"chat_id": key, "turn": n, "question": messages[n]["content"], "answer": messages[n + 1]["content"]}
        for key, messages in chats().items()
        for n in range(0, len(messages), 2)
    ]
    assert said(source(shuffled(rows), group_by="chat_id")) == chats()


def test_messages_that_name_their_parents_follow_them_and_may_branch():
    rows = table(chats(), id=lambda n: "qwertzuiopas"[n], parent_id=lambda n: "qwertzuiopas"[n - 1] if n else None)
    assert said(source(shuffled(rows), group_by="chat_id")) == chats()
    again = rows[1] | {"id": "x", "content": "Another answer"}
    corpus = prepare(shuffled([*rows[:2], again]), CHAT, group_by="chat_id")
    question, answer = chats()["c0"]
    paths = [{"messages": [question, answer | {"content": text}]} for text in (answer["content"], "Another answer")]
    assert list(corpus) == list(prepare(paths, CHAT))


def test_the_corpus_is_that_of_whole_chats_from_any_container_with_any_workers(write):
    wanted = prepare([{"messages": messages} for messages in chats().values()], CHAT)
    path = write("a.csv", as_csv(rows := table(chats(), turn=str)))
    for data, workers in (path, 2), (pd.DataFrame(rows), 1), (iter(rows), 1):
        assert list(prepare(data, CHAT, group_by="chat_id", workers=workers)) == list(wanted)
    origin = prepare(path, CHAT, group_by="chat_id")[2].origin
    assert (origin.row, origin.line, origin.columns) == (2, 8, {"chat_id": "c2"})
    assert said(pickle.loads(pickle.dumps(source(path, group_by="chat_id", split="train[:2]")))) == chats(2)


def test_a_folder_is_reused_only_for_the_same_key(write, tmp_path):
    path = write("a.jsonl", jsonl(table(chats(), part=lambda n: n // 2)))
    keys = "chat_id", ["chat_id", "part"], "chat_id"
    assert [len(prepare(path, CHAT, group_by=key, out=tmp_path / "out")) for key in keys] == [12, 42, 12]


def test_a_bad_row_is_named_and_spoils_only_a_chat_that_it_stands_in(write):
    lines = list(map(json.dumps, table(chats(3))))
    path = write("a.jsonl", "\n".join([*lines[:2], "{between", *lines[2:4], "{amid", *lines[4:]]))
    with pytest.raises(DataError, match=r"a\.jsonl, line 3: .*not valid JSON"):
        prepare(path, CHAT, group_by="chat_id")
    corpus = prepare(path, CHAT, group_by="chat_id", on_error="skip")
    assert [example.origin.columns["chat_id"] for example in corpus] == ["c0", "c2"]
    assert corpus.report.dropped["invalid JSON"].count == 2


def test_a_key_that_no_row_has_is_refused_even_when_rows_are_skipped():
    with pytest.raises(DataError, match=r"group_by= names 'chat'.*'chat_id', 'role'"):
        prepare(table(chats()), CHAT, group_by="chat", on_error="skip")
    with pytest.raises(TypeError, match="group_by must be"):
        source(table(chats()), group_by=0)


def request(number):
    body = {"model": "m", "messages": [{"role": "user", "content": f"Q{number}"}]}
    return {"custom_id": f"r{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}


def result(number, text=None):
    choice = {"message": {"role": "assistant", "content": text or f"A{number}"}, "finish_reason": "stop"}
    response = {"status_code": 200, "body": {"choices": [choice]}}
    return {"id": f"b{number}", "custom_id": f"r{number}", "response": response, "error": None}


def failure(number):
    return result(number) | {"response": None, "error": {"code": "batch_expired"}}


def test_requests_are_joined_with_their_results_and_the_others_are_counted(write, tmp_path, caplog):
    write("requests.jsonl", jsonl([request(number) for number in range(7)]))
    write("results.jsonl", jsonl(shuffled([*map(result, [0, 1, 2, 3, 4, 9]), failure(4), failure(5)])))
    corpus = prepare(tmp_path, CHAT, group_by="custom_id")
    assert list(corpus) == list(prepare([{"question": f"Q{n}", "answer": f"A{n}"} for n in range(5)], CHAT))
    assert {reason: entry.count for reason, entry in corpus.report.dropped.items()} == {
        "failed request": 1,
        "no matching row": 2,
    }
    assert list(source(tmp_path, group_by="custom_id")) == [request(n) | result(n) for n in range(5)]
    assert "no matching row" in caplog.text


def test_a_join_keeps_both_values_of_a_field_and_refuses_two_results():
    rows = [{"n": 7, "q": "Q", "at": 1}, {"n": "7", "a": "A", "at": 2}]
    for data in rows, rows[::-1]:
        (row,) = source(data, group_by="n", columns={"question": "q", "answer": "a"})
        assert row == {"n": "7", "question": "Q", "answer": "A", "at": 2, "at_2": 1}
    with pytest.raises(DataError, match="differ in 'response'"):
        source([request(0), result(0), result(0, "Other")], group_by="custom_id")[0]


def test_the_rows_are_not_held_in_memory():
    rows = ({"chat_id": n % 500, "role": "user", "content": str(n) * 16_000} for n in range(1000, 2000))
    tracemalloc.start()
    grouped = source(rows, group_by="chat_id")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [message["content"][:4] for message in grouped[499]["messages"]] == ["1499", "1999"]
    assert peak < 64e6 / 4
