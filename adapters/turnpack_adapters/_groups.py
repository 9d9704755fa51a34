"""What the torch and JAX functions for preference groups have in common."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class GroupSums(NamedTuple):
    """Each array is `[rows, width]`, and column `g - 1` is for the row's group `g`. The other columns hold zeros.

    Attributes:
        chosen, rejected: The sum of each side's log-probabilities, each multiplied by its loss weight.
        chosen_tokens, rejected_tokens: The sum of those weights, which is 0 where there is no such side.
    """

    chosen: Any
    rejected: Any
    chosen_tokens: Any
    rejected_tokens: Any

    @property
    def is_pair(self) -> Any:
        """True for each group that has both sides."""
        return (self.chosen_tokens > 0) & (self.rejected_tokens > 0)


def require_groups(log_probs: Any, batch: Mapping[str, Any]) -> None:
    if "group_ids" not in batch:
        raise ValueError("The batch has no 'group_ids'. Prepare its corpus with preferences=True.")
    if tuple(log_probs.shape) != (shape := tuple(batch["group_ids"].shape)):
        raise ValueError(
            f"log_probs has the shape {tuple(log_probs.shape)}, but the batch has {shape}. Give the log-probability "
            "of each of batch['targets'], with no further shift."
        )
