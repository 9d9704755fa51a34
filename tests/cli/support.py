import json
import shutil
from pathlib import Path

from click.testing import CliRunner

from tests.support import models
from turnpack.cli.main import main

EXAMPLES = Path(__file__).parents[2] / "examples"
CHATS = str(EXAMPLES / "chats.jsonl")
MODEL = ["--model", models.SMOLLM]


def run(*arguments, code=0, color=False):
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, color=color)
    assert done.exit_code == code, done.output
    return done.stdout if code == 0 else done.stderr


def written(folder, *rows):
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def example_recipe(folder):
    for path in [*EXAMPLES.glob("*.jsonl"), EXAMPLES / "recipe.yaml"]:
        shutil.copy(path, folder)
    return folder / "recipe.yaml"


def recipe_of(folder, **sections):
    """JSON is YAML too."""
    (path := folder / "run.yaml").write_text(json.dumps({"chat": {"model": models.SMOLLM}, **sections}))
    return path
