import json

import pytest

from tests.support.masks import exchanges
from tests.support.tokenizers import stock
from turnpack import ChatFormat, Recipe

START = "chat: {model: some/model}\n"


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Reads a recipe that lies beside chats.jsonl and maths.jsonl, away from the working directory."""
    monkeypatch.setattr(ChatFormat, "from_pretrained", lambda *_, **__: stock("smollm2"))
    chats = [exchanges(f"Tell me about thing {number}.", "It is " + "very " * (number % 7)) for number in range(60)]
    maths = [{"question": f"What is {number} + 1?", "answer": str(number + 1)} for number in range(30)]
    for name, rows in ("chats", chats), ("maths", [*maths, chats[4], maths[0]]):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def read(text, start=START, encoding="utf-8", **options):
        (tmp_path / "run.yaml").write_text(start + text, encoding)
        return Recipe.from_file(tmp_path / "run.yaml", **options)

    return read
