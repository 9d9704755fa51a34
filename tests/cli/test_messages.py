import click
import pytest

from tests.cli.support import recipe_of, run, written
from tests.support.masks import exchanges
from turnpack.cli.main import main
from turnpack.cli.messages import respelled


@pytest.mark.parametrize(
    ("python", "flags"),
    [
        ("Leave them out with on_error='skip'.", "Leave them out with --on-error skip."),
        ("more than max_len=2,048, so raise max_len.", "more than --seq-len 2048, so raise --seq-len."),
        ("give columns={'question': 'my q', 'answer': 'a'}, or", "give --columns 'question=my q,answer=a', or"),
        ("Give prepare() or Normalize allow_urls=True.", "Give --allow-urls."),
        ("The model's name, config= and the row's split=.", "The model's name, --config and the row's --split."),
        ("Use fingerprint='x' or input_ids.", None),
        ("It holds 'set on_error= to', \"it's max_len too\" and `a split= b`.", None),
        ("split=train/max_len.jsonl and max_len.jsonl, line 2", None),
    ],
)
def test_arguments_become_flags_and_users_text_stays(python, flags):
    with click.Context(main.commands["stats"]):
        assert respelled(python) == (flags or python)


def test_with_a_recipe_arguments_become_its_keys(tmp_path):
    data = str(written(tmp_path, exchanges("a", "b " * 99)))
    recipe = recipe_of(tmp_path, sources={"long": {"data": data, "max_len": 64, "overlong": "raise"}})
    error = run("build", recipe, code=1)
    assert all(part in error for part in ("`max_len: 64`", "`overlong: truncate`", "from `sources.long` in"))
    assert "--" not in error
