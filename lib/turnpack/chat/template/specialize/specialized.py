"""What tracing leaves: a text with placeholders, and the steps that a row's values must pass to be put into it."""

from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from turnpack.chat.template.specialize.placeholders import Builder


class Step(NamedTuple):
    """One operation of the template on a row's values. It is a guard, or it derives a text such as a call's JSON.

    Attributes:
        result: The number of the placeholder for the text that it derives; `None` for a guard.
        expected: For a guard, what the operation has to give.
        memo_key: It has one if it depends on the recurring value alone, so that its outcome can be kept.
    """

    function: Callable[..., Any]
    operands: Sequence[Builder]
    result: int | None
    expected: Builder
    memo_key: Hashable | None

    def run(self, values: Sequence[Any]) -> str | bool:
        """The derived text, or whether the guard holds. Whatever is false means that the row takes another path."""
        try:
            found = self.function(*[build(values) for build in self.operands])
        except Exception:  # the template itself will meet the same, and say what is wrong
            return False
        return found if self.result is not None else is_same(found, self.expected(values))


def is_same(one: Any, other: Any) -> bool:
    """Stricter than `==`, for which `1`, `1.0` and `True` are alike."""
    return type(one) is type(other) and (one == other if type(one) in (str, bool, int) else repr(one) == repr(other))


@dataclass(frozen=True)
class Specialized:
    """A template for one shape of conversation.

    Attributes:
        text: The rendering, with placeholders for the inputs and for the derived texts, whose numbers follow theirs.
        derived: What the derived texts were for the stand-in, with `""` for those that are not needed.
    """

    text: str
    steps: Sequence[Step]
    derived: Sequence[str]

    def complete(self, values: list[Any], memo: MutableMapping[Hashable, Any]) -> bool:
        """Appends the derived texts to a row's values, and says whether all guards hold.

        `memo` belongs to the row's recurring value, and keeps what depends on that alone.
        """
        values += self.derived
        outcome: Any
        for step in self.steps:
            if step.memo_key is None:
                outcome = step.run(values)
            elif (outcome := memo.get(step.memo_key)) is None:
                outcome = memo[step.memo_key] = step.run(values)
            if not outcome:
                return False
            if step.result is not None:
                values[step.result] = outcome
        return True
