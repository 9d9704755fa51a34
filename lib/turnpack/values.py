"""The values that pass between the steps."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any, Literal, NamedTuple, NotRequired, Self, TypeAlias, TypedDict, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from turnpack.fields import Extras, Preference, checked_extra

Ints: TypeAlias = NDArray[np.integer[Any]]
Floats: TypeAlias = NDArray[np.floating[Any]]

Batch: TypeAlias = dict[str, NDArray[Any]]
"""One optimizer step on one rank, as `[rows, width]` arrays that are already shifted.

`tokens` are the inputs, `targets` the next tokens and `loss_weights` the weights of those predictions. `position_ids`
count from 0 in each example, and `segment_ids` number a row's examples from 1. `turnpack/fields.py` declares every key.
"""

MediaKind: TypeAlias = Literal["image", "audio", "video"]

MediaFile: TypeAlias = str | bytes
"""An image or a clip that is not decoded yet: the absolute path of its file, or that file's bytes."""

MediaSource: TypeAlias = MediaFile | tuple[MediaFile, ...]
"""One file or, for a video that is given as a list of frames, the file of each."""

_Member = TypeVar("_Member")
_Tuple = TypeVar("_Tuple", bound=tuple[Any, ...])

_MAX_ID = 2**31 - 1
_NO_EXTRAS: Extras = {}

ORIGIN = "_origin"
"""The key under which a Conversation carries its Origin through a lazy chain."""

CARRIED = "_carried"
"""Likewise for its side of a preference pair, and the names of its extras."""


def from_fields(kind: type[_Tuple]) -> Callable[[Iterable[Any]], _Tuple]:
    """As a NamedTuple's `_make`, in half the time. It is for values that are made for each row, and checks nothing."""
    return functools.partial(tuple.__new__, kind)


class Message(TypedDict):
    """One message, in OpenAI's shape. Further keys reach the template as they are.

    `content` is a string, or a list of `{"type": "text", "text": ...}` and `{"type": "image", "image": ...}`.
    Audio and video are parts like an image.
    A call is `{"type": "function", "function": {"name": ..., "arguments": {...}}}`, with or without an `id`.
    A text part may have a `weight` of its own. A tool's result that was an object or a list is JSON text in `content`,
    and keeps its value under `_result`.
    """

    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    weight: NotRequired[float]


class Conversation(TypedDict, total=False):
    """A normalised row: a plain dict, whose further keys are the row's other columns.

    It holds `messages`, or else `prompt` and `completion`, or else `text`. The last two use no template. A token
    row holds its own columns of ids and masks instead, as arrays.
    """

    messages: list[Message]
    tools: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any]
    prompt: str
    completion: str
    text: str


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an example came from. It can index the source: `source(data)[origin.row]`.

    Attributes:
        row: The row's number in the whole source, from 0.
        file: The file that holds it, if any.
        line: Its line in that file, from 1, if the file has lines.
        source: Its corpus's name in a mixture.
        columns: The row's other columns.
    """

    row: int
    file: str | None = None
    line: int | None = None
    source: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __index__(self) -> int:
        return int(self.row)

    def __str__(self) -> str:
        place = f"line {self.line}" if self.line else f"row {self.row}"
        return ", ".join(part for part in (self.source, self.file, place) if part)


class PlacedRow(dict[str, Any]):
    """A row as it was written, that also knows where it stands."""

    def __init__(self, cells: Mapping[str, Any], origin: Origin) -> None:
        super().__init__(cells)
        self.origin = origin


def origin_in(element: object) -> Origin | None:
    """That of any element of a chain: a row, a Conversation, what `Render` gives, an Example, or several."""
    origin = getattr(element, "origin", None)
    if origin is None and (type(element) is dict or isinstance(element, Mapping)):
        origin = element.get(ORIGIN)
    return origin if isinstance(origin, Origin) else None


class Several(tuple[_Member, ...]):
    """What one row has given, as one element of Grain."""

    __slots__ = ()

    @classmethod
    def as_element(cls, members: Sequence[_Member]) -> "Self | _Member | None":
        """One stands for itself, and none is `None`, which is Grain's word for dropped."""
        return cls(members) if len(members) > 1 else members[0] if members else None

    @property
    def origin(self) -> Origin | None:
        return origin_in(self[0]) if self else None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)!r})"


class Conversations(Several[Conversation]):
    """The branches of a tree, or the sides of a preference pair."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            raise TypeError("This row gave several conversations. Put your function into `chain`, which gives it each.")
        return super().__getitem__(index)

    @property
    def is_group(self) -> bool:
        return any(getattr(cast(Any, one).get(CARRIED), "preference", None) for one in self)


class ImageShape(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height} pixels"


class AudioShape(NamedTuple):
    """The length of a clip at the processor's sampling rate."""

    samples: int
    rate: int

    def __str__(self) -> str:
        return f"{self.samples / self.rate:.1f} s"


class VideoShape(NamedTuple):
    """A video, and the frames that were chosen from it.

    Attributes:
        total: How many frames it has.
        fps: Their rate, which a list of frames may lack.
        frames: The numbers of the chosen ones.
        seeks: For each of those, the timestamps of its key frame and of itself, if the file has an index.
    """

    width: int
    height: int
    total: int
    fps: float | None
    frames: tuple[int, ...]
    seeks: tuple[tuple[int, int], ...] = ()

    def __str__(self) -> str:
        return f"{len(self.frames)} of {self.total} frames at {self.width}x{self.height}"


MediaShape: TypeAlias = ImageShape | AudioShape | VideoShape


@dataclass(frozen=True, slots=True)
class MediaItem:
    """An image or a clip of an Example, and the tokens `start:stop` that stand for it.

    Attributes:
        shape: All that its tokens depend on.
        checksum: That of its bytes, by which a replaced file is noticed. Old folders lack it.
    """

    kind: MediaKind
    source: MediaSource
    shape: MediaShape
    start: int
    stop: int
    checksum: str | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class MediaArrays:
    """What a processor makes of one example's media.

    Attributes:
        joined: Arrays that a batch joins along their first axis, such as `pixel_values` and `input_features`.
        per_token: Arrays with one entry for each token of the example, such as `token_type_ids`.
    """

    joined: Mapping[str, NDArray[Any]]
    per_token: Mapping[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Media:
    """An Example's media in the order of their tokens, and the function that makes their arrays for a batch."""

    items: Sequence[MediaItem]
    load: Callable[["Example"], MediaArrays] = field(compare=False, repr=False)


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """One sequence to train on, not shifted: `weights[i]` is the loss on predicting `tokens[i]`.

    Nothing predicts the first token, so `weights[0]` never counts.

    Attributes:
        tokens: int32 `[n]`. An id that is negative, fractional or too large for that is refused.
        weights: float32 `[n]`.
        origin: The row that it came from.
        turn_ends: For each answer, the number of tokens up to its end: where it can be cut.
        media: Its images, audio and video, if it has any.
        extras: Further numbers by name, each a scalar, `[n]` or `[n, k]`, and not shifted either. Whole numbers become
            int32, and others float32.
        preference: Its part in a group that `prepare(preferences=True)` made: `preferred`, `place` and `size`.
        cut_from: Its length before `Truncate` cut trained tokens off, if it did.
        has_prompt: It has a prompt that is trained too, so `Truncate` does not take it for plain text.

    >>> Example([5, 6, 2], [0, 1, 1]).weights
    array([0., 1., 1.], dtype=float32)
    """

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]
    _: KW_ONLY
    origin: Origin | None = None
    turn_ends: Sequence[int] = ()
    media: Media | None = None
    extras: Extras = field(default_factory=dict)
    preference: Preference | None = None
    cut_from: int | None = None
    has_prompt: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        tokens, weights = _token_ids(self.tokens), np.asarray(self.weights, np.float32)
        if tokens.ndim != 1 or tokens.shape != weights.shape:
            raise ValueError(
                f"An Example needs flat tokens and one weight for each, but the shapes are {tokens.shape} "
                f"and {weights.shape}."
            )
        object.__setattr__(self, "tokens", tokens)
        object.__setattr__(self, "weights", weights)
        if not isinstance(self.extras, Mapping):
            raise TypeError(f"An Example's extras are a dict of numbers by name, but these are {self.extras!r:.60}.")
        if self.extras:
            extras = {name: checked_extra(name, value, len(tokens)) for name, value in self.extras.items()}
            object.__setattr__(self, "extras", extras)

    def __len__(self) -> int:
        return len(self.tokens)

    def __eq__(self, other: object) -> bool:
        """Examples are equal if they train the same, wherever they came from."""
        return (
            isinstance(other, Example)
            and np.array_equal(self.tokens, other.tokens)
            and np.array_equal(self.weights, other.weights)
            and self.media == other.media
            and self.preference == other.preference
            and self.extras.keys() == other.extras.keys()
            and all(np.array_equal(values, other.extras[name]) for name, values in self.extras.items())
        )


class Examples(Several[Example]):
    """What one row gives where that is not one Example: a split history, a text's chunks, a preference group, or none.

    They travel through Grain as one element, which `pack`, `batches` and `Corpus.from_examples` take apart.
    """

    __slots__ = ()

    @property
    def is_group(self) -> bool:
        return any(example.preference for example in self)


def examples_in(element: Example | Examples | None) -> Examples:
    """The examples in one element of a chain. `None` is Grain's word for a dropped one."""
    return element if isinstance(element, Examples) else Examples(() if element is None else (element,))


def _token_ids(given: Any) -> NDArray[np.int32]:
    ids = np.asarray(given)
    if ids.dtype.kind in "iu" and ids.size and ids.min() >= 0 and (ids.dtype == np.int32 or int(ids.max()) <= _MAX_ID):
        return ids.astype(np.int32, copy=False)
    for index, token in enumerate(ids.ravel().tolist()):
        if isinstance(token, bool) or not isinstance(token, Real) or token < 0 or not token <= _MAX_ID or token % 1:
            raise ValueError(
                f"Token {index} of the Example is {token!r:.60}, but an id is a whole number from 0 to {_MAX_ID:,}. "
                "Give the tokenizer's own ids. To leave a token untrained, keep its id and give it the weight 0."
            )
    return ids.astype(np.int32)


class ExampleArrays:
    """The arrays of an Example without media, which is all that a batch needs and far quicker to make."""

    __slots__ = ("extras", "preference", "tokens", "weights")
    origin: Origin | None = None
    media: Media | None = None

    def __init__(
        self,
        tokens: NDArray[np.int32],
        weights: NDArray[np.float32],
        extras: Extras = _NO_EXTRAS,
        preference: Preference | None = None,
    ) -> None:
        self.tokens, self.weights, self.extras, self.preference = tokens, weights, extras, preference

    def __len__(self) -> int:
        return len(self.tokens)


def element_of(chain: Any, index: int) -> Any:
    """`chain[index]`. A `StopIteration` from one of its functions would pass for the end of the data."""
    try:
        return chain[index]
    except StopIteration as error:
        raise stopped_early("A function of the chain", Origin(index)) from error


def stopped_early(who: str, origin: Origin | None) -> RuntimeError:
    place = "" if origin is None else f"{origin}: "
    return RuntimeError(
        f"{place}{who} raised StopIteration, as `next` does when nothing is left. Give `next` a default, and "
        "return None to drop a row."
    )
