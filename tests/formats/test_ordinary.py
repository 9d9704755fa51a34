import json

import numpy as np
import pytest

from tests.formats.samples import SAID, A, U, sharegpt
from turnpack import Normalize

GPT = sharegpt(("human", "Q"), ("gpt", "A"))
PLAIN = {
    "messages": {"messages": [U, A]},
    "messages beside their prompt": {"prompt": "Q", "messages": [U, A], "chosen": [U, A], "rejected": [U, U]},
    "conversation": {"conversation": [U, A]},
    "conversations": {"conversations": GPT},
    "conversations with roles": {"conversations": [U, A]},
    "beside empty messages": {"messages": [], "conversations": GPT},
    "loud names": {" Messages": [{"ROLE": " User", "Content": "Q"}, {"From": "GPT", "Value": "A"}]},
    "in a string": {"messages": json.dumps([U, A])},
    "each in a string": {"messages": [json.dumps(U), json.dumps(A)]},
    "in an array": {"messages": np.array([U, A])},
    "an object of lists": {"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}},
    "null weights": {"conversations": [turn | {"weight": None} for turn in GPT], "system_prompt": None},
    "gaps of pandas": {"messages": np.nan, "question": "Q", "answer": "A", "system": np.nan},
    "alpaca": {"instruction": "Q", "input": "", "output": "A", "text": "### Q A"},
    "dolly": {"instruction": "Q", "context": "", "response": "A"},
    "question": {"Question": "Q", "Answer": "A"},
    "response": {"prompt": "Q", "response": "A"},
    "two lists": {"prompt": [U], "completion": [A]},
    "two lists in strings": {"prompt": json.dumps([U]), "completion": json.dumps([A])},
    "a list and a text": {"prompt": [U], "completion": "A"},
    "a list and a message": {"prompt": GPT[:1], "completion": GPT[1]},
    "a completion that repeats its prompt": {"prompt": "Q", "completion": [U, A]},
}


@pytest.mark.parametrize("shape", PLAIN)
def test_every_spelling_of_one_exchange_gives_the_same_turns(turns, shape):
    assert turns(PLAIN[shape]) == SAID


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Colour: ", "completion": " red", "id": 1},
        {"prompt": "Staff?", "completion": '[{"name": "Ann", "role": "cook"}]'},
        {"text": "Once.", "messages_seen": 3},
    ],
)
def test_text_without_a_template_stays_as_it_is(row):
    assert Normalize()(row) == row


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"q": "Q", "a": "A"}, "columns are: 'q', 'a'. "),
        ({"q": "Q", "a": "A"}, "columns={'question': "),
        ({"id": 1, "dialog": [U, A]}, "columns={'messages': 'dialog'}"),
        ({"system": "SYSTEM: S", "chat": "USER: Q\n\nASSISTANT: A"}, "maker="),
        ({"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"}, "maker="),
        ({"instruction": "Q", "completions": [{"response": "A"}]}, "maker="),
        ({"input": {"messages": [U]}, "preferred_output": [A]}, "'preferred_output'"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "'answer': 'chosen'"),
        ({"context": "P", "question": "Q", "answers": {"text": ["A"]}}, "maker='squad'"),
        ({"instruction": "Q", "output": None, "text": "### Q"}, "empty, 'output'"),
        ({"text": "Q", "response": "A"}, "no known shape"),
        ({"prompt": "Translate.", "input": "Q", "output": "A"}, "'prompt' holds a second value"),
        ({"id": 1, "chat_id": 7, "role": "user", "content": "Q"}, "group_by='chat_id'."),
        ({"Session": 7, "role": "Assistant", "text": "A"}, "group_by='Session'."),
        ({"case_id": 7, "sender": "bot", "body": "A"}, "group_by='case_id', and columns={'role': 'sender'"),
        ({"prompt": "Q", "response_0": "A", "response_1": "B", "better_response_id": 1}, "of them with a maker="),
        ({"question": "Total: 5", "answer": ""}, "`answer` is empty"),
        ({"messages": []}, "`messages` is empty"),
        ({"messages": "[{'role': 'user'}]"}, "double quotes"),
        ({"Text": "a", "text": "b"}, "Two columns"),
        ({"question": "Q", "answer": "A", "history": ["q"]}, "a pair"),
    ],
)
def test_a_row_that_would_be_misread_gets_a_message_that_says_what_to_change(refusal, row, advice):
    assert advice in str(refusal(row))
