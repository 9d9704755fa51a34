"""Follows docs/tutorial.md, and pairs each output that it shows with what its step really prints."""

import contextlib
import io
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from click.testing import CliRunner

from turnpack.cli.main import main

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "tutorial.md"
STEP = re.compile(
    r"```(?P<language>python|sh)\n(?P<code>[^`]*)```\n\n(?P<mark><!-- depends on the weights -->\n)?"
    r"```text\n(?P<shown>.*?)```",
    re.DOTALL,
)


class Output(NamedTuple):
    shown: str
    printed: str
    depends_on_weights: bool


def follow(folder):
    shutil.copy(ROOT / "examples" / "chats.jsonl", folder)
    page, variables = PAGE.read_text("utf-8"), {}
    steps = list(STEP.finditer(page))
    assert sum(step["language"] == "python" for step in steps) == page.count("```python")
    with contextlib.chdir(folder):
        return [Output(step["shown"], _run(step, variables), bool(step["mark"])) for step in steps]


def _run(step, variables):
    if step["language"] == "sh":
        return CliRunner().invoke(main, step["code"].split()[1:], catch_exceptions=False).stdout
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(step["code"], variables)
    return printed.getvalue()
