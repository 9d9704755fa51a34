"""Tests a model on media, and keeps ranks in step of which only some have media.

Only a processor can make the arrays of media, so the tests use rows of the user's own batches.

An encoder runs only on the ranks that have its media. `DistributedDataParallel` waits for a gradient of every
parameter, so those that had none are given zeros. A sharded model gathers each layer when it runs, so there every rank
must run the encoder, on a row that is not trained.
"""

import contextlib
import functools
import itertools
import logging
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from turnpack import Batch, collate
from turnpack.layout import MEDIA_SIZES, Ints, has_trees, joined_keys, per_token_keys, stack_media, take_rows
from turnpack_adapters.hf._for_model.attention import sequence_ends
from turnpack_adapters.hf._for_model.layouts import SLOT_KEYS, roots_only
from turnpack_adapters.hf._for_model.probe import Probe, SwapTrial
from turnpack_adapters.hf._for_model.runner import ForwardFailed, ModelRunner
from turnpack_adapters.hf._for_model.search import LengthLimits, VerifiedLayout, search

_log = logging.getLogger("turnpack")
_AUDIO_NAMES = ("input_", "audio", "feature")  # how transformers begins them, as in `input_features`
_LENGTHS_TRIED = 16  # An encoder that keeps every n-th frame shows the padding at only some lengths.


class Padding(NamedTuple):
    """The clips of the array `name` have these lengths along `axis`, and zeros after that."""

    name: str
    axis: int
    lengths: Ints


class MediaChecks:
    """Keeps a row with each of the processor's arrays, and what testing the model on those rows has shown.

    The ranks of a sharded model meet media at different steps. They keep the same rows, so that they can test together.
    """

    def __init__(self, probe: Probe, limits: LengthLimits) -> None:
        self.probe, self._limits = probe, limits
        self._name, self._is_sharded = type(probe.model.base).__name__, probe.model.is_sharded
        self._samples: dict[str, Batch] = {}
        self._layouts: dict[tuple[bool, frozenset[str]], Sequence[VerifiedLayout]] = {}
        self._hears_padding: bool | None = None
        if probe.model.replicated:
            _reduce_unused_parameters(probe.model.replicated)

    def checked(self, batch: Batch) -> Batch:
        """Returns the batch as the model is to get it. Raises `ValueError` if it cannot be exact.

        It has lost any padding that the model would hear, and gained a row for media that only other ranks have.
        """
        if not _is_in_worker():
            names = self._test_what_is_new(batch)
            for row in self._samples_with(names) if self._is_sharded else ():
                if not set(joined_keys(row)) <= set(joined_keys(batch)):
                    batch = _with_untrained_row(batch, row)
        elif joined_keys(batch) and (self._is_sharded or (self._hears_padding is None and _padding_of(batch))):
            raise ValueError(
                f"This {self._name} must be tested on the media of this batch, which a DataLoader's worker cannot do. "
                "Leave collate_fn out, and call what for_model gave on each batch that the DataLoader hands you."
            )
        if not self._hears_padding or (padding := _padding_of(batch)) is None:
            return batch
        if padding.lengths.min() < padding.lengths.max():
            raise ValueError(
                f"This {self._name} hears the padding of a clip, so clips of different lengths cannot be exact in one "
                "call. Give it one example at a time, with packing='none' and micro-batches of one row."
            )
        return _resized(batch, padding, padding.lengths.max())

    def layouts(self, batch: Batch) -> Sequence[VerifiedLayout]:
        """Returns the layouts that are exact with all kinds of media met so far.

        They can differ from those for text. Some models pass their keyword arguments on to an encoder, where the
        text's `cu_seqlens` are wrong, and some let the tokens of an image see each other.
        """
        trees, names = tested = has_trees(batch), frozenset(self._samples)
        if _is_in_worker() and (tested not in self._layouts or not names.issuperset(joined_keys(batch))):
            return ()
        if tested not in self._layouts:
            trials = [self._trial(row) for row in self._samples_with(names)]
            self._layouts[tested] = search(self.probe, self._limits, trees=trees, media=trials)
            if not self._layouts[tested]:
                _log.warning(
                    "Packed media are not exact on this model, so in a batch with media each example gets its own row."
                )
        return self._layouts[tested]

    def _test_what_is_new(self, batch: Batch) -> set[str]:
        """Returns the names of the processor's arrays in the batches of all ranks that run the model together."""
        model, own = self.probe.model, _names_with_entries(batch)
        padding = _padding_of(batch) if self._hears_padding is None else None
        names, paddings = zip(*model.of_all_ranks((own, padding)), strict=True)
        for rank, theirs in enumerate(names):
            for name in theirs:
                if name not in self._samples:
                    row = model.of_rank(rank, _smallest_row(batch, name) if name in own else {})
                    self._require_read(row)
                    self._samples = dict.fromkeys(_names_with_entries(row), row) | self._samples
        for rank, theirs in enumerate(paddings):
            if theirs and self._hears_padding is None:
                row = model.of_rank(rank, _smallest_row(batch, padding.name) if padding else {})
                self._hears_padding = self._test_padding(row, theirs)
        return set(itertools.chain(*names))

    def _samples_with(self, names: Collection[str]) -> list[Batch]:
        """The kept rows that between them have these arrays, in the same order on every rank."""
        rows = (self._samples[name] for name in sorted(names) if name in self._samples)
        return list({id(row): row for row in rows}.values())

    def _require_read(self, row: Batch) -> None:
        """Most models take any keyword argument, and would train on the placeholders without a word."""
        for name in (name for name in joined_keys(row) if row[name].dtype.kind == "f" and row[name].ndim > 1):
            factors = np.random.default_rng(0).uniform(-2, 2, row[name].shape[-1:])
            noisy = row[name] * np.asarray(factors, row[name].dtype)
            with contextlib.suppress(ForwardFailed):  # the model's own error, in training, says more
                if name not in self._samples and self.probe.have_equal_logits(row, row | {name: noisy}):
                    raise ValueError(
                        f"The batch has `{name}`, which this {self._name} does not read. Use the model that the "
                        "processor belongs to."
                    )

    def _test_padding(self, row: Batch, padding: Padding) -> bool:
        """The clips are also negated, as a ReLU can hide the padding of one clip and show that of the next."""
        longest = int(_lengths(row[padding.name], padding.axis).max())
        for length, sign in itertools.product(range(longest, max(longest - _LENGTHS_TRIED, 0), -1), (1, -1)):
            bare = _resized(row | {padding.name: sign * row[padding.name]}, padding, length)
            with contextlib.suppress(ForwardFailed):  # as where the tokens or the model fix the length
                if not self.probe.have_close_logits(bare, _resized(bare, padding, longest + _LENGTHS_TRIED)):
                    return True
        return False

    def _trial(self, row: Batch) -> SwapTrial:
        """Puts the row's examples with media between two examples of text, which then change places."""
        segments = row["segment_ids"]
        with_media = segments[np.isin(row["tokens"], placeholder_ids(self.probe.model))]
        kept = np.isin(segments, with_media) if len(with_media) else segments > 0
        x, y = (collate([[example]]) for example in self.probe.examples(7, 7))

        def between(before: Batch, after: Batch) -> Batch:
            after = after | {"segment_ids": after["segment_ids"] + segments.max() + 1}
            inner = row | {"segment_ids": segments + 1}
            blank = np.zeros_like(before["tokens"])
            return row | {
                name: np.hstack([before.get(name, blank), inner[name][kept][None], after.get(name, blank)])
                for name in (*before, *per_token_keys(row))
            }

        return SwapTrial(between(x, y), between(y, x))


def placeholder_ids(model: ModelRunner) -> list[int]:
    ids = (getattr(model.base.config, f"{kind}_token_id", None) for kind in ("image", "audio", "video"))
    return [token for token in ids if isinstance(token, int)]


def _is_in_worker() -> bool:
    """A DataLoader's worker must not run the model."""
    return torch.utils.data.get_worker_info() is not None


def _names_with_entries(batch: Batch) -> Sequence[str]:
    return [name for column, name in enumerate(joined_keys(batch)) if batch[MEDIA_SIZES][:, column].any()]


def _smallest_row(batch: Batch, name: str) -> Batch:
    """A copy of the row that has the fewest entries of this array, but some."""
    sizes = batch[MEDIA_SIZES][:, joined_keys(batch).index(name)]
    index = int(np.where(sizes > 0, sizes, np.inf).argmin())
    return {key: array.copy() for key, array in roots_only(take_rows(batch, index, index + 1)).items()}


def _padding_of(batch: Batch) -> Padding | None:
    """Finds the zeros with which a batch has made its clips equally long."""
    for name in joined_keys(batch):
        if name.startswith(_AUDIO_NAMES) and batch[name].dtype.kind == "f":
            for axis in range(1, batch[name].ndim):
                if (lengths := _lengths(batch[name], axis)).min() < batch[name].shape[axis]:
                    return Padding(name, axis, lengths)
    return None


def _lengths(clips: np.ndarray, axis: int) -> Ints:
    frames = np.moveaxis(clips, axis, 1).reshape(len(clips), clips.shape[axis], -1)
    return clips.shape[axis] - np.argmax(np.any(frames[:, ::-1], axis=2), axis=1)


def _resized(batch: Batch, padding: Padding, length: int) -> Batch:
    """Cuts the clips or pads them with zeros, and with them each array of audio that is as long, such as their mask."""
    size, arrays = batch[padding.name].shape[padding.axis], {}
    for name in (name for name in joined_keys(batch) if name.startswith(_AUDIO_NAMES)):
        array = batch[name]
        if size in array.shape[1:]:
            axis = padding.axis if name == padding.name else array.shape.index(size, 1)
            widths = [(0, max(length - size, 0) * (other == axis)) for other in range(array.ndim)]
            arrays[name] = np.pad(array, widths).take(range(length), axis)
    return batch | arrays


def _reduce_unused_parameters(model: DistributedDataParallel) -> None:
    """Ends each backward pass of this model with a gradient of zero for every parameter that has had none."""
    if not (model.find_unused_parameters or model.static_graph):
        model.register_forward_hook(torch.compiler.disable(_watch_outputs))


def _with_untrained_row(batch: Batch, row: Batch) -> Batch:
    """What a model reads of the batch, and below it this row, which has no trees. The narrower of them is padded."""
    row = row | {"loss_weights": np.zeros_like(row["loss_weights"])}
    names: tuple[str, ...] = SLOT_KEYS
    if has_trees(batch):
        row |= {"example_ids": row["segment_ids"], "subtree_end": sequence_ends(row["segment_ids"])}
        names = (*(name for name in names if name != "segment_ids"), "example_ids", "subtree_end")
    count, width = len(batch["tokens"]) + 1, max(batch["tokens"].shape[1], row["tokens"].shape[1])
    pad_id = batch["targets"][0, -1]  # nothing follows a row's last slot
    padding = {"tokens": pad_id, "targets": pad_id, "subtree_end": np.arange(width) + 1}

    def stacked(name: str) -> np.ndarray:
        array = np.full((count, width), padding.get(name, 0), batch[name].dtype)
        array[:-1, : batch[name].shape[1]] = batch[name]
        array[-1, : row[name].shape[1]] = row[name][0]
        return array

    rows = [*(take_rows(batch, index, index + 1) for index in range(count - 1)), row]
    return {name: stacked(name) for name in names} | stack_media(rows, width)


def _watch_outputs(model: DistributedDataParallel, _inputs: Any, outputs: Any) -> None:
    found = (getattr(outputs, name, None) for name in ("loss", "logits"))
    tensors = [tensor for tensor in found if tensor is not None and tensor.requires_grad]
    if tensors and model.require_backward_grad_sync:
        torch.autograd.graph.register_multi_grad_hook(tensors, functools.partial(_watch_backward, model), mode="any")


def _watch_backward(model: DistributedDataParallel, _gradient: Any) -> None:
    """The forward pass's graph cannot tell which parameters are unused, as reentrant checkpoints hide theirs."""
    unused = {parameter for parameter in model.parameters() if parameter.requires_grad}
    hooks = [parameter.register_post_accumulate_grad_hook(unused.discard) for parameter in unused]

    def finish() -> None:
        for hook in hooks:
            hook.remove()
        if parameters := [parameter for parameter in model.parameters() if parameter in unused]:
            torch.autograd.backward(parameters, [torch.zeros_like(parameter) for parameter in parameters])

    # There is no public name for this, though DDP and FSDP end their own passes with it.
    torch.autograd.Variable._execution_engine.queue_callback(finish)
