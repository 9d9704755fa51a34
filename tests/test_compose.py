import functools

import pytest

from tests.support import models
from tests.support.masks import answer, row, user
from turnpack import DataError, Mask, Normalize, Render, Tokenize, Truncate, chain, source
from turnpack.chat import transforms
from turnpack.compose import reader_of


def test_a_step_that_raises_stop_iteration_does_not_end_a_loop_over_the_rows():
    def step(conversation):
        return conversation if conversation["id"] != 1 else next(iter(()))

    rows = source([{"question": "Q", "answer": "A", "id": number} for number in range(3)])
    with pytest.raises(RuntimeError, match=r"row 1: .* StopIteration"):
        list(rows.map(chain(Normalize(), step)))


def _steps(chat):
    return [Normalize(), Render(chat), Tokenize(chat), Mask(on_error="skip"), Truncate(60, on_error="skip")]


def _mapped(dataset, steps):
    return functools.reduce(lambda made, step: made.map(step), steps, dataset)


def _rows():
    """Among them are a row with nothing to train, one that is too long, and one of ids."""
    answers = [answer("Yes."), answer("No.", weight=0), answer("so " * 90), answer("Well, maybe.", weight=0.5)]
    ids = {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}
    return source([*(row(user(f"Number {n}?"), answers[n % 4], id=n) for n in range(9)), ids])


@pytest.mark.parametrize(
    ("build", "calls"),
    [
        (lambda rows, steps: rows.pipe(_mapped, steps), 1),
        (lambda rows, steps: rows.map(chain(*steps)), 1),
        (
            lambda rows, steps: (
                rows.filter(lambda one: one.get("id") != 3).map(chain(*steps[:3])).pipe(_mapped, steps[3:])
            ),
            1,
        ),
        (lambda rows, steps: rows.pipe(_mapped, steps).shuffle(seed=1), 8),
    ],
)
def test_elements_that_are_read_together_are_those_read_singly(build, calls, monkeypatch):
    dataset, indices = build(_rows(), _steps(models.chat())), [7, 0, 9, 1, 2, 3, 3, 5]
    wanted, made, tokenize = [dataset[index] for index in indices], [], transforms.tokenize_lazily
    monkeypatch.setattr(transforms, "tokenize_lazily", lambda *given: made.append(given) or tokenize(*given))
    found = reader_of(dataset)(indices)
    assert found == wanted
    assert [one and (one.origin, one.origin.columns, one.turn_ends) for one in found] == [
        one and (one.origin, one.origin.columns, one.turn_ends) for one in wanted
    ]
    assert len(made) == calls


def test_a_step_that_fills_one_dict_again_is_safe_when_elements_are_read_together():
    shared = {}
    dataset = _rows()[:9].map(lambda one: shared.update(one) or shared).pipe(_mapped, _steps(models.chat())[1:])
    assert reader_of(dataset)(range(9)) == [dataset[index] for index in range(9)]


def test_a_fault_among_elements_read_together_names_its_own_row():
    with pytest.raises(DataError, match=r"row 5: .*nothing to train"):
        reader_of(_rows().pipe(_mapped, [*_steps(models.chat())[:3], Mask()]))([0, 5, 3])
