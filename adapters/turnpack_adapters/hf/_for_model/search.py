"""Finds the cheapest layouts that are exact on a model, and the sizes up to which they are.

There is one rule for packs, trees and media. The candidates are tried from the cheapest on, and each that passes the
probe is kept, until no other can reach further. A batch then takes the first that it fits, or else one example a row.
"""

import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from turnpack import Batch
from turnpack.layout import Ints, example_lengths, owner_ids
from turnpack_adapters.hf._for_model.attention import MaskForm, Masking, Reach
from turnpack_adapters.hf._for_model.layouts import FLASH_ATTENTION_KEYS, UNPACKED, Layout
from turnpack_adapters.hf._for_model.probe import MOVED, SHORT_WIDTH, Probe, SwapTrial
from turnpack_adapters.hf._for_model.runner import ForwardFailed

_ALWAYS_PROBED, _MOST_PROBED = 256, 2048  # widths
_PROBED_LENGTH = 70  # tokens in the examples of a wide trial, where no window asks for more
_SMALL_REACH = {"sliding_window": 5, "attention_chunk_size": 6}

_WINDOWS = re.compile(r"window(_size|_len)?$|^attention_chunk_size$")
_COUNTED_IN_ROWS = re.compile(r"^attention_chunk_size$|^index\w*_(topk|block_size|compress_ratio)$|^keep_window_size$")
_SCALED_FROM = re.compile(r"^floor_scale$|_n_floor$")


@dataclass(frozen=True)
class LengthLimits:
    """The lengths at which a model may start to behave differently. A short test misses them, so the config is read.

    Attributes:
        longest: The most tokens in an example, for a model with learned position embeddings.
        windows: The sizes of its sliding windows and attention chunks. A 4D mask replaces those.
        widths_to_probe: Widths past which a row must be tested, because some models count slots and not positions.
        widest: The most slots in a row before attention is scaled by the slot's number.
        long_rope: Past this many tokens, the longest example switches the rotary frequencies of its whole batch.
        dynamic_rope: Past this many tokens, each further token changes the frequencies of the whole batch.
    """

    longest: int | None
    windows: tuple[int, ...]
    widths_to_probe: tuple[int, ...]
    widest: int | None
    long_rope: int | None
    dynamic_rope: int | None

    @classmethod
    def of(cls, config: Any) -> "LengthLimits":
        settings = config.to_dict()
        counts = {name: value for name, value in settings.items() if type(value) is int and value > 1}

        def matching(pattern: re.Pattern[str]) -> list[int]:
            return [value for name, value in counts.items() if pattern.search(name)]

        context = getattr(config, "max_position_embeddings", None) or settings.get("max_seq_len")
        rotary = settings.get("rope_parameters") or settings.get("rope_theta")
        longest = None if rotary or not context or context < 0 else context
        ropes = {rope.get("rope_type") or rope.get("type"): rope for rope in _rope_settings(settings)}
        original = (settings | dict(ropes.get("longrope", {}))).get("original_max_position_embeddings") or context
        return cls(
            longest=longest,
            windows=tuple(matching(_WINDOWS)),
            widths_to_probe=tuple(sorted({*matching(_COUNTED_IN_ROWS), *([longest] if longest else [])})),
            widest=min((value - 1 for value in matching(_SCALED_FROM)), default=None),
            long_rope=original if "longrope" in ropes else None,
            dynamic_rope=context if "dynamic" in ropes else None,
        )

    @property
    def plain_length(self) -> int | None:
        """The most tokens that an example can have, whatever else is in its batch."""
        return min(filter(None, (self.longest, self.long_rope, self.dynamic_rope)), default=None)

    def require_fit(self, lengths: Ints) -> None:
        """Refuses examples of these lengths if no layout can be exact for them together."""
        least, most = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
        if self.longest and most > self.longest:
            raise ValueError(
                f"An example has {most:,} tokens, but this model is exact only up to {self.longest:,}. Prepare the "
                f"data with max_len={self.longest}."
            )
        switched = self.long_rope and least <= self.long_rope < most
        if switched or (self.dynamic_rope and most > self.dynamic_rope and least < most):
            raise ValueError(
                f"An example has {most:,} tokens. Past {self.plain_length:,}, this model changes its rotary "
                f"frequencies for the whole batch, so also for the example of {least:,}. Prepare the data with "
                f"max_len={self.plain_length}, or give the model one example at a time, with packing='none' and "
                "micro_batches(batch, 1)."
            )


def _rope_settings(settings: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yields the RoPE settings, which are one dict for the whole model or one for each type of layer."""
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    yield from (entry for entry in (rope, *rope.values()) if isinstance(entry, Mapping))


def find_limits(probe: Probe) -> LengthLimits:
    """Reads the config's limits, and lowers them until padded rows are exact. Raises `ValueError` if they never are."""
    model = probe.model.base
    if model.config.is_encoder_decoder:
        raise ValueError(
            f"A {type(model).__name__} has an encoder, but a Batch is for a causal model. Use such a model."
        )
    limits = LengthLimits.of(probe.model.config)
    why = "its logits change with the padding or the other rows of a batch"
    try:
        if probe.is_exact_unpacked(15) and probe.keeps_rows_apart():
            return _lowered_for_padding(replace(limits, windows=tuple({*limits.windows, *probe.windows()})), probe)
    except ForwardFailed as error:
        why = f"it cannot run as a causal language model on padded rows ({error})"
    raise ValueError(
        f"No batch can be exact on this {type(model).__name__}: {why}. Try another attn_implementation, or call the "
        "model on one example of the corpus at a time."
    )


def _lowered_for_padding(limits: LengthLimits, probe: Probe) -> LengthLimits:
    """Sparse attention can break ties by a row's width, and then even padding changes a long example."""
    most = min(_MOST_PROBED, limits.plain_length or _MOST_PROBED) - SHORT_WIDTH
    for width in limits.widths_to_probe:
        if (length := width + width // 2) < most and not probe.is_exact_unpacked(length):
            return replace(limits, longest=width)
    return limits


@dataclass(frozen=True)
class VerifiedLayout:
    """A layout that has passed the probe.

    Attributes:
        widest: The most slots in a row for which it is known to be exact.
        longest: The most tokens in an example for which it is known to be exact.
        is_linear: Whether a row costs what its examples cost, however wide it is.
    """

    layout: Layout
    widest: float = math.inf
    longest: float = math.inf
    is_linear: bool = False

    def can_drop_padding(self, batch: Batch) -> bool:
        """Whether the batch has padding, and one row of all its other slots would be exact and cheaper."""
        owners = owner_ids(batch)
        return self.is_linear and not owners.all() and int(np.count_nonzero(owners)) <= self.widest

    def excess(self, batch: Batch) -> str | None:
        """The limit that this batch goes past, if any."""
        rows, width = batch["tokens"].shape
        if width * (rows if self.layout.rows == "joined" else 1) > self.widest:
            return f"rows of {self.widest:,} slots"
        return f"examples of {self.longest:,} tokens" if example_lengths(batch).max(initial=0) > self.longest else None


def layout_for(batch: Batch, verified: Sequence[VerifiedLayout]) -> VerifiedLayout:
    """Returns the first layout whose limits the batch is within, or else one example a row."""
    if fitting := next((each for each in verified if not each.excess(batch)), None):
        return fitting
    if verified:
        past = max(verified, key=lambda each: (each.widest, each.longest)).excess(batch)
        warnings.warn(  # from one place and in the same words, so Python shows it once
            f"Packing is known to be exact on this model only up to {past}. Past that, each example gets a padded "
            "row of its own, which takes more memory. Lower seq_len to keep them packed.",
            stacklevel=1,
        )
    return VerifiedLayout(UNPACKED)


def search(
    probe: Probe, limits: LengthLimits, *, trees: bool, media: Sequence[SwapTrial] = ()
) -> tuple[VerifiedLayout, ...]:
    """Returns the layouts that are exact on packs or on trees, and on these trials with media. It may find none."""
    keys = [()] if trees else [(*FLASH_ATTENTION_KEYS, "seq_idx"), FLASH_ATTENTION_KEYS, ("seq_idx",), ()]
    axes = [None] if probe.rope_index is None else [4, 3] if media else [4, 3, None]

    def verified_for(layout: Layout) -> VerifiedLayout | None:
        if not all(probe.is_exact(layout, trial, training=True) for trial in media):
            return None
        if (layout, trees) not in probe.verdicts:
            probe.verdicts[layout, trees] = _verify(layout, probe, limits, trees)
        return probe.verdicts[layout, trees]

    found = []
    for rows, mask in _candidates(probe, trees):
        spellings = (Layout(rows, own, mask, count) for own in keys for count in axes)
        if verified := next(filter(None, map(verified_for, spellings)), None):
            found.append(_for_use(verified, probe))
            if _is_final(found[-1], limits):
                break
    return tuple(found)


def _is_final(verified: VerifiedLayout, limits: LengthLimits) -> bool:
    """Whether no later candidate can reach further. Another mask may, if the limit is due to this one."""
    if verified.longest < math.inf or verified.widest in limits.windows:
        return False
    has_failed = verified.widest <= _MOST_PROBED and verified.widest != limits.widest
    return verified.widest == math.inf or (verified.layout.rows == "packed" and not (has_failed and verified.is_linear))


def _for_use(verified: VerifiedLayout, probe: Probe) -> VerifiedLayout:
    """This model is known not to read the mask's values, but another that is given the same inputs may."""
    mask = verified.layout.mask
    if _is_flash(probe):  # which would read them as indices, past its tensors' ends
        return replace(verified, is_linear=True)
    if mask and mask.form in ("branches", "kernel"):
        return replace(verified, layout=replace(verified.layout, mask=replace(mask, strict=False)), is_linear=True)
    return verified


def _candidates(probe: Probe, trees: bool) -> Iterator[tuple[Literal["packed", "joined"], Masking | None]]:
    """Yields how to arrange the rows and which mask to pass, cheapest first."""
    model = probe.model
    is_plain = model.attention in ("eager", "sdpa")
    if _is_flash(probe):  # it takes the window from the model, and the borders of packs too
        mask = Masking("branches", model.embedding.weight.dtype, Reach(), strict=True) if trees else None
        yield from (("packed", mask), ("joined", mask))
        return
    if is_plain:
        has_kernel = {"cpu": trees, "cuda": probe.computes_in_half}.get(model.device.type)
        forms: list[MaskForm] = ["kernel", "branches"] if has_kernel and model.attention == "sdpa" else ["branches"]
        yield from (("packed", mask) for form in forms for mask in _masks(probe, form))
        if not trees:  # the kernels of hybrid models take borders only in one row
            yield from (("joined", mask) for form in forms for mask in _masks(probe, form))
    if not trees:  # the model makes its own mask from the positions
        yield from (("packed", None), ("joined", None))
    if is_plain or (trees and model.attention == "flex_attention"):
        yield from (("packed", mask) for mask in _masks(probe, "dense" if is_plain else "flex"))


def _masks(probe: Probe, form: MaskForm) -> list[Masking]:
    """The ways in which a config's window and chunk may apply to its layers, the likeliest first."""
    config = probe.model.config
    kinds = getattr(config, "layer_types", None) or ()
    sizes = (getattr(config, name, None) for name in _SMALL_REACH)
    window, chunk = (size if type(size) is int and size > 0 else None for size in sizes)
    typed = Reach(window if "sliding_attention" in kinds else None, chunk if "chunked_attention" in kinds else None)
    ways = [(typed, True)] * any(typed) + [(Reach(window), False), (Reach(), False), (typed, True)]
    return [Masking(form, probe.model.embedding.weight.dtype, *way, strict=True) for way in dict.fromkeys(ways)]


def _is_flash(probe: Probe) -> bool:
    return "flash" in probe.model.attention


def _verify(layout: Layout, probe: Probe, limits: LengthLimits, trees: bool) -> VerifiedLayout | None:
    """Tests short rows of text, and then a row that is a little wider than each size at which the model may change.

    The first size that fails, or that costs too much to test, becomes the layout's limit. If the layout fails at a
    width that the config does not explain, the result is `None`.
    """
    if not probe.is_exact(layout, probe.short_trial(trees), training=True):
        return None
    if layout.mask and not trees and not probe.takes_labels(layout) and probe.takes_labels(UNPACKED):
        return None  # its loss reads the mask as that of the padding
    obeyed = _obeyed_sizes(layout, probe, trees)
    windows = set(limits.windows if layout.mask else ()) - obeyed  # a mask replaces those that the model would make
    widths = set(limits.widths_to_probe) - obeyed
    verified = VerifiedLayout(layout, limits.widest or math.inf)

    def holds(width: int, size: int) -> bool:
        length = min(
            size + MOVED if size in windows else _PROBED_LENGTH, verified.longest, limits.plain_length or width
        )
        return probe.is_exact(layout, probe.wide_trial(width, int(length), trees))

    for size in sorted({_ALWAYS_PROBED, *windows, *widths}):
        is_tested = size <= _MOST_PROBED and size + SHORT_WIDTH <= verified.widest
        if size < SHORT_WIDTH // 2 or (is_tested and holds(size + SHORT_WIDTH, size)):  # the short trial is that wide
            continue
        if size in windows - widths and not trees:  # in a pack, a window does not depend on where the example lies
            verified = replace(verified, longest=min(size, verified.longest))
        elif not is_tested or (size in windows | widths and size >= SHORT_WIDTH and holds(size, size)):
            return replace(verified, widest=min(size, verified.widest))
        else:
            return None
    return verified


def _obeyed_sizes(layout: Layout, probe: Probe, trees: bool) -> set[int]:
    """The mask's window and chunk, if the model is seen to use them in just the way that the mask does.

    A real window can be too long to test. So the config is given a short one for a moment.
    """
    config, mask = probe.model.config, layout.mask
    if mask and _is_flash(probe):
        return {getattr(config, "sliding_window", None) or 0}
    if mask is None or not any(mask.reach):
        return set()
    original = {name: size for name, size in zip(_SMALL_REACH, mask.reach, strict=True) if size}
    small = {name: _SMALL_REACH[name] for name in original}
    shrunk = replace(layout, mask=replace(mask, reach=Reach(*map(small.get, _SMALL_REACH))))
    try:
        config.update(small)
        return set(original.values()) if probe.is_exact(shrunk, probe.short_trial(trees)) else set()
    finally:
        config.update(original)
