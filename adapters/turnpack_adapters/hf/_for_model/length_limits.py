"""The lengths at which a model may start to behave differently. A short test misses them, so the config is read."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from turnpack.values import Ints

_WINDOWS = re.compile(r"window(_size|_len)?$|^attention_chunk_size$")
_COUNTED_IN_ROWS = re.compile(r"^attention_chunk_size$|^index\w*_(topk|block_size|compress_ratio)$|^keep_window_size$")
_SCALED_FROM = re.compile(r"^floor_scale$|_n_floor$")


@dataclass(frozen=True)
class LengthLimits:
    """What a language model's config says about lengths.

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
