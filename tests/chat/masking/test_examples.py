import itertools
import random

import numpy as np
import pytest

from tests.support import models
from tests.support.masks import answer, row, user
from turnpack import Example, Mask, Render, Tokenize, Truncate, chain
from turnpack.chat.masking.examples import make_examples
from turnpack.chat.tokenize import tokenize


def conversations(count):
    draw = random.Random(0)
    for _ in range(count):
        turns = (
            (user("word " * draw.randint(1, 30)), answer("so " * draw.randint(1, 30), weight=draw.choice([0, 0.5, 1])))
            for _ in range(draw.randint(1, 3))
        )
        yield row(*itertools.chain(*turns))


@pytest.mark.parametrize("overlong", ["turns", "truncate", "drop"])
@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
def test_many_at_once_give_what_each_gives_alone(train_on, overlong):
    chat, rows = models.chat(), list(conversations(40))
    steps = chain(
        Render(chat), Tokenize(chat), Mask(train_on, on_error="skip"), Truncate(90, overlong, on_error="skip")
    )
    alone = {number: example for number, one in enumerate(rows) if (example := steps(one)) is not None}
    examples = make_examples(tokenize(chat, list(map(Render(chat), rows))), train_on, 90, overlong).examples
    assert 0 < len(alone) < len(rows) or train_on == "all"
    assert {source: examples.example(number) for number, source in enumerate(examples.sources)} == alone


def test_an_example_can_give_way_to_several_or_none_and_the_others_stay():
    chat = models.chat()
    whole = make_examples(tokenize(chat, list(map(Render(chat), conversations(4)))), "all").examples
    pieces = [Example([1, 2], [0, 1], turn_ends=(2,)), Example([3, 4, 5], [0, 1, 1])]
    changed = whole.replaced({0: [], 2: pieces})
    assert list(changed.sources) == [1, 2, 2, 3]
    assert [changed.example(number) for number in range(4)] == [whole.example(1), *pieces, whole.example(3)]
    assert np.array_equal(changed.lengths, [whole.lengths[1], 2, 3, whole.lengths[3]])
