"""The stages put together: `chain` for Grain, `encode` for one row, and the user's steps among them."""

import collections
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from turnpack.chat.format import ChatFormat, internals_of, require_format
from turnpack.chat.render import SPLIT, Render
from turnpack.chat.tokenize import Tokenize
from turnpack.decontamination.step import CONTAMINATED, Decontaminate
from turnpack.errors import DataError, TemplateError, explain
from turnpack.formats.normalize import GivesConversations, Item, Normalize, Step, Steps
from turnpack.formats.token_ids import IDS, has_ids, holds_ids
from turnpack.ledger import NO_DRAWS, ChainLedger, Ledger
from turnpack.notes import ignored_names
from turnpack.options import History, TrainOn
from turnpack.pipeline import Chain, Each, Stage, UserFunction, checked, require_input, run_on_elements
from turnpack.tokens.mask import Mask
from turnpack.values import Example, Examples


def encode(
    row: Mapping[str, Any],
    chat: ChatFormat,
    *,
    train_on: TrainOn = "assistant",
    history: History = "as_served",
    ignore: str | Collection[str] = (),
) -> Example:
    """One row to one Example: `Normalize`, `Render`, `Tokenize` and `Mask` in one call.

    `prepare` describes the options. A row of which it makes several examples is refused, unless
    `history="as_rendered"`.
    """

    def encoded(steps: Chain) -> Example:
        ledger = ChainLedger(NO_DRAWS, steps.logged, names_finder=False)
        (stages,) = steps.parts
        (made,) = run_on_elements(stages, [require_input(stages[0], row, Mapping)], ledger)
        if isinstance(made, Examples):
            raise _needs_several(len(made), SPLIT.kind in ledger.notes).at(made.origin)
        return made

    require_format(chat)
    return checked(encoded, _encoder(chat, train_on, history, ignored_names(ignore)))


@functools.lru_cache(4)
def _encoder(chat: ChatFormat, train_on: TrainOn, history: History, ignore: tuple[str, ...]) -> Chain:
    """It is kept, so that it logs each kind of note once."""
    return Chain((Render(chat, history=history, ignore=ignore), Tokenize(chat), Mask(train_on)))


def chain(*transforms: Step) -> Chain:
    """One transform that applies these in order. As in Grain, `None` means dropped and ends the chain.

    Beside turnpack's own it takes functions, and Grain's `Filter`, `Map` and `RandomMap`. Where a row has given several
    conversations or examples, they get each by itself. Those between `Normalize` and `Render` are `prepare`'s `steps`.

    >>> chain(str.strip, str.upper)(" ok ")
    'OK'
    """
    links: list[Stage | Each] = []
    for link in itertools.chain.from_iterable(map(_links_of, transforms)):
        if isinstance(link, Render):
            steps = list(itertools.takewhile(lambda before: isinstance(before, Each), reversed(links)))
            if 0 < len(steps) < len(links) and isinstance(links[-len(steps) - 1], Normalize):
                functions = [step.function.given for step in reversed(steps) if isinstance(step, Each)]
                links[-len(steps) :] = stages_of(functions, link, shows_origin=True)
        links.append(link)
    return Chain(tuple(links))


def stages_of(steps: Sequence[Step], render: Render, *, shows_origin: bool = False) -> Iterator[Stage]:
    """The user's steps before `render`, as stages."""
    for searches, run in itertools.groupby(steps, lambda step: isinstance(step, Decontaminate)):
        if searches:
            yield _Decontamination(tuple(run), render.chat)
        else:
            yield Steps(tuple(map(UserFunction, run)), render, shows_origin)


@dataclass(frozen=True)
class _Decontamination(GivesConversations):
    """Searches the whole block at once, which is several times quicker than row by row."""

    takes = "Normalize"

    steps: tuple[Decontaminate, ...]
    chat: ChatFormat

    def run(self, block: Iterable[Item], ledger: Ledger) -> Iterator[Item]:
        items = list(block)
        conversations = [self._in_words(item.read.conversation) for item in items]
        found = collections.ChainMap(*(step.matches(conversations) for step in self.steps))
        for number in sorted(found):
            ledger.drop(DataError(found[number], reason=CONTAMINATED), items[number].row)
        return (item for number, item in enumerate(items) if number not in found) if found else iter(items)

    def _in_words(self, conversation: Any) -> Any:
        """A token row as its text. Ids that the vocabulary lacks are refused when it is rendered."""
        if not (holds_ids(conversation) and has_ids(conversation)):
            return conversation
        tokens = np.concatenate([conversation[name] for name in IDS if isinstance(conversation.get(name), np.ndarray)])
        known = (tokens >= 0) & (tokens < internals_of(self.chat).encoder.description.vocabulary_size)
        return {"text": self.chat.tokenizer.decode(tokens[known].tolist())}


def _links_of(transform: Step) -> Sequence[Stage | Each]:
    if isinstance(transform, Chain):
        return transform.links
    return [transform if isinstance(transform, Stage) else Each(UserFunction(transform))]


def _needs_several(count: int, is_split: bool) -> DataError | TemplateError:
    if is_split:
        return TemplateError(
            f"The template rewrites earlier turns, so this row needs {count} examples to train each answer as it was "
            "given. prepare() and chain() make them. "
            + explain("For one example all the same, give {history:fix}.", history="as_rendered"),
            reason="several examples",
        )
    return DataError(
        "The row is a tree whose `replies` branch, so it holds several conversations. Use prepare() or chain(), which "
        "train them all, or keep one reply at each branch with a maker=.",
        reason="tree that branches",
    )
