"""Batches for a PyTorch training loop."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from turnpack import Batch
from turnpack.layout import find_branches, owner_ids, require_trees
from turnpack.options import require_count
from turnpack_adapters._extras import needs
from turnpack_adapters._groups import GroupSums, require_groups
from turnpack_adapters._tensors import Device, as_batch, tensor, tensors

with needs("turnpack[torch]"):
    import torch

if TYPE_CHECKING:
    from grain import DatasetIterator

__all__ = ["Prefetcher", "example_sums", "group_log_probs", "to_torch", "tree_mask", "tree_mask_mod", "tree_varlen"]


def to_torch(batch: Batch, device: Device = None) -> dict[str, torch.Tensor]:
    """The Batch as tensors under the same keys, already shifted, with int64 ids and no float64.

    A copy to CUDA starts from pinned memory and does not block.

    >>> from turnpack import Example, collate
    >>> to_torch(collate([[Example([5, 6, 7], [0, 1, 1])]]))["targets"]
    tensor([[6, 7, 0]])
    """
    return tensors(as_batch(batch), device)


def example_sums(values: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor:
    """`[examples]`: for each example, in the order of `origins`, the sum of its values times their loss weights.

    >>> from turnpack import Example, collate
    >>> batch = collate([[Example([5, 6, 7], [0, 1, 1]), Example([8, 9], [0, 0.5])]])
    >>> example_sums(torch.tensor([[1.0, 2.0, 4.0, 8.0, 16.0]]), batch).tolist()
    [3.0, 4.0]

    Args:
        values: `[rows, width]`, one for each of `batch["targets"]`. Untrained slots are not read.
        batch: A Batch or a piece of one. It may be packed, and may share prefixes.
    """
    owners, weights = (
        torch.as_tensor(each, device=values.device) for each in (owner_ids(dict(batch)), batch["loss_weights"])
    )
    if values.shape != weights.shape:
        raise ValueError(
            f"The values have the shape {tuple(values.shape)}, but the batch has {tuple(weights.shape)}. Give one for "
            "each of batch['targets'], with no further shift."
        )
    counts, is_trained = owners.amax(1, keepdim=True), weights != 0
    weighted = values[is_trained] * weights[is_trained]
    numbers = (owners - 1 + counts.cumsum(0) - counts)[is_trained]
    return weighted.new_zeros(int(counts.sum())).index_add(0, numbers, weighted)


def group_log_probs(log_probs: torch.Tensor, batch: Mapping[str, Any]) -> GroupSums:
    """Sums the log-probabilities of the trained tokens of each group's chosen side, and those of its rejected side.

    >>> batch = {
    ...     "group_ids": torch.tensor([[1, 1, 1, 1]]),
    ...     "preferred": torch.tensor([[1, 1, 0, 0]]),
    ...     "loss_weights": torch.tensor([[1.0, 1.0, 0.0, 1.0]]),
    ... }
    >>> sums = group_log_probs(torch.tensor([[-1.0, -2.0, -4.0, -8.0]]), batch)
    >>> sums.chosen[sums.is_pair].tolist(), sums.rejected[sums.is_pair].tolist()
    ([-3.0], [-8.0])

    Args:
        log_probs: `[rows, width]`, the log-probability of each of `batch["targets"]`. Untrained slots are not read.
        batch: A Batch of a corpus with preferences, or a piece of one. It may be packed, and may share prefixes.

    Returns:
        A named tuple of `chosen` and `rejected`, and of `chosen_tokens` and `rejected_tokens`, which count their
        tokens. Each is `[rows, width]`, with a row's groups in its first columns. `is_pair` is true for each group
        that has both sides.
    """
    require_groups(log_probs, batch)
    groups, preferred, weights = (
        torch.as_tensor(batch[name], device=log_probs.device) for name in ("group_ids", "preferred", "loss_weights")
    )
    weighted = torch.where(weights != 0, log_probs, 0) * weights
    columns = (groups.long() - 1).clamp(min=0)  # padding adds its zeros to the first group

    def summed(values: torch.Tensor, side: int) -> torch.Tensor:
        return torch.zeros_like(values).scatter_add(1, columns, torch.where(preferred == side, values, 0))

    return GroupSums(summed(weighted, 1), summed(weighted, 0), summed(weights, 1), summed(weights, 0))


def tree_mask(batch: Mapping[str, Any], *, window: int | None = None) -> torch.Tensor:
    """bool `[rows, 1, width, width]` for a batch with shared prefixes: true where a query may see a key.

    It takes the arguments of `tree_mask_mod`. Every query sees itself, so no softmax is over nothing.

    >>> tree = {"position_ids": torch.tensor([[0, 1, 1]]), "subtree_end": torch.tensor([[3, 2, 3]])}
    >>> tree_mask(tree)[0, 0].int().tolist()
    [[1, 0, 0], [1, 1, 0], [1, 0, 1]]
    """
    sees, ends = tree_mask_mod(batch, window=window), torch.as_tensor(batch["subtree_end"])
    rows, slots = (torch.arange(size, device=ends.device) for size in ends.shape)
    return sees(rows[:, None, None, None], None, slots[:, None], slots)


def tree_mask_mod(batch: Mapping[str, Any], *, window: int | None = None) -> Callable[..., torch.Tensor]:
    """The same mask as a `mask_mod` of FlexAttention, for `torch.compile(create_block_mask)`.

    Args:
        batch: What `to_torch` gives for a Batch with shared prefixes. The mask is on its device.
        window: For a sliding layer, how many tokens a query sees, counting itself.
    """
    require_trees(batch)
    if window is not None:
        require_count("window", window)
    ends, positions = torch.as_tensor(batch["subtree_end"]), torch.as_tensor(batch["position_ids"])

    def sees(row: torch.Tensor, _head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        seen = (key <= query) & (query < ends[row, key])
        return seen if window is None else seen & (positions[row, query] - window < positions[row, key])

    return sees


class _Varlen(NamedTuple):
    key_indices: torch.Tensor
    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int


def tree_varlen(batch: Batch, device: Device = None) -> _Varlen:
    """What variable-length flash attention needs for a Batch with shared prefixes, whose rows are laid end to end.

    Each branch is a sequence of queries. Its keys and values are gathered by `key_indices`, and are those of its whole
    example. So the kernel must align its causal mask at the bottom right, as FlashAttention does since version 2.1.

    Returns:
        A named tuple of `key_indices`, `cu_seqlens_q`, `cu_seqlens_k`, `max_seqlen_q` and `max_seqlen_k`.
    """
    require_trees(batch)
    branches = find_branches(as_batch({name: batch[name] for name in ("example_ids", "position_ids")}))
    queries, keys = branches.query_offsets, branches.key_offsets
    longest = int((queries[1:] - queries[:-1]).max()), int((keys[1:] - keys[:-1]).max())
    return _Varlen(tensor(branches.key_indices, device), tensor(queries, device), tensor(keys, device), *longest)


@dataclass(frozen=True)
class _Ahead:
    """What came of fetching a batch early, and where the iterator stood before that."""

    state: dict[str, Any]
    step: int
    value: Any = None
    error: Exception | None = None


class Prefetcher(Iterator[Any]):
    """Copies the next batch to the device, on a CUDA stream of its own, while this one is trained on.

    Its state counts only the batches handed out, and is that of the iterator in every other way.

    Args:
        iterator: What `Batches.iterate` gives.
        device: Where the tensors go.
        convert: Called as `convert(batch, device=device)`: `to_torch`, what `for_model` gives, or your own.
    """

    def __init__(self, iterator: "DatasetIterator", device: Device, *, convert: Callable[..., Any] = to_torch) -> None:
        if not hasattr(iterator, "get_state"):
            raise TypeError(f"Prefetcher takes what batches.iterate() gives, but got a {type(iterator).__name__}.")
        self._iterator, self._device, self._convert = iterator, device, convert
        on_cuda = device is not None and torch.device(device).type == "cuda"
        self._stream = torch.cuda.Stream(device) if on_cuda else None
        self._ahead: _Ahead | None = None

    @property
    def step(self) -> int:
        """The number of the batch that comes next."""
        return self._ahead.step if self._ahead else self._iterator.step

    def __next__(self) -> Any:
        ready = self._ahead or self._fetch()
        if ready.error is not None:
            self.set_state(ready.state)
            raise ready.error
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        self._ahead = self._fetch()
        return ready.value

    def get_state(self) -> dict[str, Any]:
        return dict(self._ahead.state) if self._ahead else self._iterator.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._iterator.set_state(state)
        self._ahead = None

    def close(self) -> None:
        self._iterator.close()

    def _fetch(self) -> _Ahead:
        state, step = self._iterator.get_state(), self._iterator.step
        if self._stream is not None:
            # The copy may reuse the memory of earlier batches, so the steps that were queued on those must be over.
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            batch = next(self._iterator)
            with torch.cuda.stream(self._stream):
                return _Ahead(state, step, self._convert(batch, device=self._device))
        except Exception as error:  # raised when its batch is asked for, as is the end of the run
            return _Ahead(state, step, error=error)
