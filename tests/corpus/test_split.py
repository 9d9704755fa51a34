import numpy as np
import pytest

from tests.support.examples import numbered
from tests.support.masks import exchanges
from tests.support.tokenizers import stock
from turnpack import Corpus, prepare, split

ROWS = [exchanges(f"q{number}", "a", id=number) for number in range(1000)]
EXAMPLES = numbered([4] * 5 + [12] * 60)
LARGE = Corpus.from_examples(EXAMPLES[5:])


def sides(rows, template="smollm2", seed=0, **options):
    parts = split(prepare(rows, stock(template), **options), validation=0.1, test=0.2, seed=seed)
    return [{example.origin.columns["id"] for example in part} for part in parts]


def test_the_parts_share_out_the_rows_by_seed():
    train, validation, test = sides(ROWS)
    assert sorted([*train, *validation, *test]) == list(range(1000))
    assert (len(validation), len(test)) == pytest.approx((100, 200), abs=35)
    assert sides(ROWS, seed=1)[1] != validation


def test_a_row_stays_on_its_side_when_the_data_grows_or_the_model_changes():
    grown = sides(ROWS[::-1], "llama3")
    assert sides(ROWS[300:600]) == [side & set(range(300, 600)) for side in grown]


def test_all_examples_of_a_row_stay_together():
    vary = lambda c: [exchanges(f"{c['id']} {n}", "a", id=c["id"]) for n in range(3)]  # noqa: E731
    assert sides(ROWS, steps=[vary]) == sides(ROWS)


def test_parts_are_the_same_in_every_release():
    assert sorted(sides(ROWS[:60])[1]) == [8, 31, 37, 52, 59]


def test_parts_copy_no_tokens_and_have_their_own_figures():
    train, validation, test = split(LARGE, validation=0.3)
    assert np.shares_memory(train[0].tokens, LARGE[train[0].origin.row].tokens)
    assert train.report.tokens + validation.report.tokens == LARGE.report.tokens
    assert len({LARGE.fingerprint, train.fingerprint, validation.fingerprint}) == 3
    assert len(test) == 0


def test_impossible_shares_are_refused():
    with pytest.raises(ValueError, match="less than 1"):
        split(LARGE, validation=100)
