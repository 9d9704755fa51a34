"""Ordinary metadata is counted, and never refused."""

import csv
import json

import pytest

from tests.formats.published import EXCHANGES, WORSE, data_sets, preference_sets
from tests.support.models import chat
from turnpack import Mask, Normalize, Render, Tokenize, chain, encode, prepare

ROWS = range(len(EXCHANGES))


def trained(examples):
    return [model().tokenizer.decode(example.tokens[example.weights > 0][:-1]) for example in examples]


def model():
    return chat(template_name="qwen2_5")


def as_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        cells = [[c if c is None or isinstance(c, str) else json.dumps(c) for c in row.values()] for row in rows]
        csv.writer(file).writerows([rows[0], *cells])
    return path


@pytest.mark.parametrize("name", data_sets(0))
def test_a_widely_used_data_set_needs_no_option(name, tmp_path, caplog):
    rows = [data_sets(n)[name] for n in ROWS]
    corpus, lazy = prepare(rows, model()), chain(Normalize(), Render(model()), Tokenize(model()), Mask())
    for text, (_, answer) in zip(trained(corpus), EXCHANGES, strict=True):
        assert text == answer or ("text" in rows[0] and answer.endswith(text))  # nothing predicts a first token
    assert list(corpus) == list(prepare(as_csv(tmp_path / "rows.csv", rows), model()))
    assert list(corpus) == [encode(row, model()) for row in rows] == list(map(lazy, rows))
    assert not caplog.records


@pytest.mark.parametrize("name", preference_sets(0))
def test_a_widely_used_set_of_pairs_needs_no_other_option_and_is_never_inverted(name, tmp_path):
    rows = [preference_sets(n)[name] for n in ROWS]
    expected = [{"question": q, "chosen": a, "rejected": WORSE} for q, a in EXCHANGES]
    for data in rows, as_csv(tmp_path / "rows.csv", rows):
        corpus = prepare(data, model(), preferences=True)
        assert trained(corpus) == [text for _, answer in EXCHANGES for text in (answer, WORSE)]
        assert list(corpus) == list(prepare(expected, model(), preferences=True))


@pytest.mark.parametrize(
    "value",
    [
        lambda n: n,
        lambda n: n // 3,
        lambda n: f"{1000 + n * 37:,}",
        lambda n: 1_700_000_000.5 + n,
        lambda n: f"{n * 2654435761 % 2**32:x}",
        lambda n: f"2024-03-{n % 28 + 1:02} 10:00",
        lambda n: f"Mon, {n % 28 + 1} Mar 2024 10:00:00 GMT",
        lambda n: f"https://example.org/a?b={n}",
        lambda n: ["Erdkunde", "Geschichte der frühen Neuzeit", "高中数学", "วิทยาศาสตร์และเทคโนโลยี"][n % 4],
        lambda n: ["de", "no", "en", "fr", "ja", "zh"][n % 6],
        lambda n: ["bäume", "wald"][: n % 3],
        lambda n: {"herkunft": "web", "jahr": 1990 + n},
        lambda n: 3 + n % 7 * 2,  # the words of its answer
        lambda n: f"{n % 28 + 1} de marzo de {1960 + n}",
        lambda n: f"{n % 28 + 1} марта {1960 + n} г.",
        lambda n: f"{1960 + n}年3月1日 10時5分",
        lambda n: f"reports/harbour board {n} final draft.pdf",
        lambda n: "Harbour Press, Inc.",
        lambda n: ["da", "no"][n % 2],
        lambda n: ["Ann Lee", "Bo Ek", "Carl van Dee"][: n % 3 + 1],
        lambda n: "Ann Lee, Bo Ek, Carl Dee and Eva Fox",
        lambda n: f"Copyright {1990 + n} Harbour Press Ltd. All rights reserved.",
        lambda n: ["lab-dev/chats", "sums_train"][n % 2],
        lambda n: 1 + n * n % 379,  # pages
        lambda n: [14, 3, 27, 8][n % 4],  # codes
        lambda n: [301, 102, 417][n % 3],
        lambda n: ["03", "01", "07"][n % 3],
        lambda n: 101 + n * 37 % 800,  # ids in no order
        lambda n: ["ja", "no", "pt-BR"][n % 3],
        lambda n: ["customer success", "sales"][n % 2],
        lambda n: 1000 + n * 397 % 1000,  # codes of four digits
        lambda n: 1975 + (n * 7 % 31 - 15) ** 3 // 99,  # years
        lambda n: ["Training", "Devices", "Sales"][n % 3],
        lambda n: False,
        lambda n: 0.7,
        lambda n: "test",
    ],
)
def test_ids_dates_categories_counts_and_constants_pass_under_any_name(value):
    rows = [{"question": "Why?", "answer": "So " * (3 + n % 7 * 2), "欄": value(n)} for n in range(60)]
    corpus = prepare(rows, chat())
    assert (len(corpus), list(corpus.report.notes)) == (60, ["unused column '欄'"])
    assert corpus[5].origin.columns == {"欄": value(5)}


@pytest.mark.parametrize("name", ["priority", "regionCode", "quarter", "Abteilungsnr", "id_cliente", "evol_round"])
def test_small_numbers_pass_under_the_name_of_a_code(name):
    rows = [{"query": "Why?", "answer": "So.", name: value} for value in (3, 1, 4, 1)]
    assert trained(prepare(rows, model())) == ["So."] * 4


@pytest.mark.parametrize("stored", [dict, json.dumps])
def test_what_metadata_says_about_a_row_passes(stored):
    def about(n):
        described = f"Item {n} was written for a course on the sea, and checked twice by the staff of the school. " * 3
        answer = EXCHANGES[n][1]
        return {"herkunft": "web", "page": 7 - n, "note": described, "photo": "a.png", "gold_answer": f"So: {answer}"}

    for name in "GSM8K", "Tulu 3":
        rows = [data_sets(n)[name] | {"metadata": stored(about(n))} for n in ROWS]
        assert list(prepare(rows, model())) == [encode(row, model()) for row in rows]
    pages = [{"text": "Once.", "meta": stored({"perplexity": 90 / (n + 1), "cut": n % 2 == 0})} for n in ROWS]
    assert len(prepare(pages, model())) == len(pages)


def test_the_length_of_a_question_is_a_count():
    rows = [{"question": "Why? " * (n * 7 % 19 + 1) * 9, "answer": "So. " * (n % 5 + 1) * 90} for n in range(30)]
    assert len(prepare([row | {"Zeichen": len(row["question"])} for row in rows], chat())) == len(rows)


def test_topics_pass_beside_an_answer_that_chooses_none():
    row = {"question": "Why?", "answer": "The tide turns when the moon has passed. " * 3, "themen": ["Physik", "Meer"]}
    assert list(prepare([row], chat())) == [encode(row, chat())]


def test_a_copy_of_the_chat_and_the_index_of_a_table_pass():
    messages = [message for n in ROWS for message in data_sets(n)["Tulu 3"]["messages"]] * 3
    nearly = " ".join(question for question, _ in EXCHANGES).upper() * 2
    copies = {"text": model().tokenizer.apply_chat_template(messages, tokenize=False), "prompt": nearly}
    rows = [
        {"messages": messages, **copies, **dict.fromkeys(["Unnamed: 0", "#", "conversation"], f"{n}")} for n in (4, 2)
    ]
    assert len(prepare(rows, model())) == len([encode(row, model()) for row in rows])


def test_the_column_that_groups_rows_is_taken():
    rows = [{"gespräch": key, **message} for key in (3, 1, 2) for message in data_sets(key)["Tulu 3"]["messages"]]
    assert len(prepare(rows, model(), group_by="gespräch")) == 3
