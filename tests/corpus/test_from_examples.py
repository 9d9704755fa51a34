import dataclasses

import numpy as np
import pytest

from tests.support.corpora import pairs, rollouts
from turnpack import Corpus, DataError, Example, split
from turnpack.corpus.corpus import selection_of


@pytest.mark.parametrize("make", [pairs, rollouts])
def test_groups_and_extras_are_kept(make):
    assert list(Corpus.from_examples(make(9))) == make(9)


def test_arrays_that_a_generator_fills_again_are_copied():
    tokens, scores = np.zeros(2, np.int32), np.zeros(2, np.float32)

    def examples():
        for number in range(3):
            tokens[:] = scores[:] = number
            yield Example(tokens, [0, 1], extras={"score": scores})

    assert [(one.tokens[0], one.extras["score"][0]) for one in Corpus.from_examples(examples())] == [
        (0, 0),
        (1, 1),
        (2, 2),
    ]


def test_a_group_is_dropped_whole_and_is_never_parted_by_a_split():
    examples = pairs(40)
    examples[3] = dataclasses.replace(examples[3], weights=0 * examples[3].weights)
    corpus = Corpus.from_examples(examples)
    assert corpus.report.dropped["nothing to train"].rows == (2, 3)
    for part in split(corpus, validation=0.3, test=0.3):
        assert [example.preference.place for example in part] == [0, 1] * (len(part) // 2) != []
    with pytest.raises(DataError, match="rest of that group"):
        Corpus.from_examples([examples[0], None, *examples[2:]])


def test_the_fingerprint_covers_extras_and_preferences():
    base = Example([5, 6], [0, 1])
    changes = [{}, {"extras": {"a": 1}}, {"extras": {"b": 1}}, {"extras": {"a": [1, 1]}}, {"extras": {"a": [[1], [1]]}}]
    changes += [{"extras": {"a": 2**24 + more}} for more in range(2)]
    changes += [{"preference": pairs(1)[0].preference._replace(size=1, preferred=good)} for good in (False, True)]
    prints = {Corpus.from_examples([dataclasses.replace(base, **change)]).fingerprint for change in changes}
    assert len(prints) == len(changes)


def test_an_extra_is_a_float_everywhere_if_it_is_anywhere_and_one_of_another_shape_is_refused():
    examples = [Example([5, 6], [0, 1], extras={"a": value}) for value in (1, 0.5, [1, 2])]
    assert [example.extras["a"].dtype for example in Corpus.from_examples(examples[:2])] == [np.float32] * 2
    with pytest.raises(DataError, match="row 2: The extra 'a'"):
        Corpus.from_examples(examples)


def test_the_prompt_of_bare_ids_is_what_precedes_the_loss_and_that_of_a_chat_is_not_guessed():
    examples = [Example([5, 6, 7], [0, 0, 1]), Example([5, 6, 8, 9], [0, 0, 1, 1]), Example([5, 6, 7], [0, 1, 1])]
    first, second, third = selection_of(Corpus.from_examples(examples)).index_column("prompt_keys")
    assert first == second != third
    chat = dataclasses.replace(examples[0], turn_ends=[3])
    assert selection_of(Corpus.from_examples([chat])).index_column("prompt_keys") is None
