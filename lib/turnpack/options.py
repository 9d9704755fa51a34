"""The arguments of the public functions as frozen values, each declared once with its type, default and help.

A function gets its signature and the `Args` of its docstring from here, through `turnpack.signatures`.
So do a recipe's keys and the command's flags, whose help is the first sentence. Nothing heavy is imported, so that a
mistake in either is reported at once. `__all__` has what an adapter needs to treat its own arguments alike.
"""

import datetime
import math
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, TypeAlias

import turnpack
from turnpack.errors import OnError, argument, explain, require_choice, require_count
from turnpack.notes import ignored_names
from turnpack.signatures import Options, called_with
from turnpack.values import Example, Examples

__all__ = ["BatchOptions", "Packing", "called_with", "explain", "ignored_names", "require_choice", "require_count"]

History: TypeAlias = Literal["as_served", "keep_reasoning", "exact", "as_rendered"]
Overlong: TypeAlias = Literal["turns", "truncate", "chunk", "drop", "raise"]
Packing: TypeAlias = Literal["none", "in_batch", "offline", "balanced"]
TrainOn: TypeAlias = Literal["assistant", "last", "all"]
Maker: TypeAlias = Callable[[Any], Mapping[str, Any] | None]
Weights: TypeAlias = Mapping[str, float] | Sequence[float]
_Map: TypeAlias = Callable[[Any, Any], Iterator[Any]]

DENSE_COST = 57_000
"""An example of `n` tokens costs `DENSE_COST * n + n**2`, as the dense layers and the attention of an 8B model do."""


def require_geometry(seq_len: int, align: int, max_segments: int | None = None) -> None:
    require_count("seq_len", seq_len)
    require_count("align", align)
    if max_segments is not None:
        require_count("max_segments", max_segments)
    if int(seq_len) % int(align):
        raise ValueError(explain("{align} must divide {seq_len}.", align=align, seq_len=seq_len))


def _require_flag(name: str, value: object) -> None:
    if value not in (False, True):
        raise ValueError(argument(name) + f" must be True or False, but is {value!r}.")


def _require_dense_cost(value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(
            argument("dense_cost") + f" must be a number of at least 0, such as {DENSE_COST}, but is {value!r}."
        )


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Options):
    """How chats are written for a model."""

    template: Annotated[
        str | os.PathLike[str] | Callable[..., str] | None,
        "Jinja text, a file of it, the name of one of the model's templates, or 'plain'. That is a built-in one which "
        "suits base models. In Python it can be a function that writes the text. By default the model's own.",
    ] = None
    template_kwargs: Annotated[
        Mapping[str, Any] | None,
        "Variables for the template, such as enable_thinking. A row's own `chat_template_kwargs` win. One that the "
        "template never reads is refused.",
    ] = None
    fold_system: Annotated[bool, "Put the system prompt into the first user turn, for templates that take none."] = (
        False
    )
    allow_special: Annotated[bool, "Let text in a message that spells a special token become that token."] = False
    as_text: Annotated[
        Collection[str],
        "Added tokens whose spelling is to stay text. It would not for one that is not special, such as `</think>`, or "
        "for a special one in a row that uses no template.",
    ] = ()
    generation_blocks: Annotated[bool, "Train on the template's {% generation %} blocks, and derive no mask."] = False
    date: Annotated[
        datetime.date, "What the template is told is today. It is fixed, so that tomorrow's batches equal today's."
    ] = datetime.date(2025, 1, 1)
    video_sampling: Annotated[
        Mapping[str, Any] | None,
        'How frames are chosen from a video file, as in {"fps": 1} or {"num_frames": 8}. These go to the video '
        "processor's `sample_frames`. By default the processor chooses as it would for a chat.",
    ] = None


@dataclass(frozen=True)
class ChatFormatCall(ChatOptions):
    tokenizer: Annotated[Any, "A tokenizer or processor of transformers, or one of Megatron's wrappers around it."]


@dataclass(frozen=True, kw_only=True)
class ModelOptions(ChatOptions):
    """What `ChatFormat.from_pretrained` takes, under the names of a recipe and of the command."""

    model: Annotated[str, "The Hub name or the folder of the model."]
    revision: Annotated[str | None, "Its branch, tag or commit on the Hub."] = None
    trust_remote_code: Annotated[bool, "Run the model's own tokenizer code."] = False


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    """How data is read as rows."""

    split: Annotated[
        Any,
        "The split of a Hub data set, DatasetDict, folder, archive or workbook, by default 'train'. You can also give "
        '`"all"`, `"train[:10%]+test"`, a `datasets.Split` or a `ReadInstruction`.',
    ] = None
    config: Annotated[str | None, "The configuration of a Hub data set."] = None
    revision: Annotated[str | None, "The branch, tag or commit of a Hub data set."] = None
    maker: Annotated[
        str | Maker | None, "A function that turns each of your rows into one that can be read, or a built-in's name."
    ] = None
    columns: Annotated[
        Mapping[str, str] | None,
        "For each of turnpack's column names, the name in your data. `{'question': 'q'}` reads `q` as the question.",
    ] = None
    encoding: Annotated[str, "The encoding of text files, such as cp1252 or utf-16. It is never guessed."] = "utf-8"


@dataclass(frozen=True, kw_only=True)
class SourceOptions(ReadOptions):
    """How data is read as rows to train on."""

    group_by: Annotated[
        str | Sequence[str] | None,
        "Rows with one value in these columns become one row. They are the messages of a chat, or a batch job's "
        'request and result, in any order and across files. `"file"` stands for a row\'s file.',
    ] = None
    on_error: Annotated[OnError, "What becomes of a bad row: 'skip' leaves it out and goes on."] = "raise"


@dataclass(frozen=True)
class SourceCall(SourceOptions):
    data: Annotated[
        Any,
        "A file, a folder, a glob or a list of them; the name of a data set on the Hub; a `Dataset`, `DatasetDict`, "
        "`IterableDataset` or DataFrame; or a list of rows. A named `maker` may have a data set of its own.",
    ] = None


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(SourceOptions):
    """How rows become a corpus."""

    max_len: Annotated[int | None, "The most tokens in an example.", 2] = None
    overlong: Annotated[
        Overlong | None,
        "What becomes of a longer example; by default it is cut, and a large loss is refused. A plain text is then cut "
        "into pieces that train all of it, and a chat after the last whole answer that fits. To accept any loss, cut "
        'every row after a whole answer (`"turns"`), keep its head (`"truncate"`), `"drop"` it, or `"chunk"` whatever '
        'has no untrained token. `"raise"` accepts none.',
    ] = None
    train_on: Annotated[
        TrainOn, "Which tokens bear loss: every answer, those after the last user message, or all tokens."
    ] = "assistant"
    history: Annotated[
        History,
        "Where a new example starts, if the template rewrites earlier turns. It starts wherever an answer would lose "
        'its reasoning or follow another prompt than a server\'s (`"as_served"`), only for its reasoning and its tools '
        '(`"keep_reasoning"`), wherever anything would change (`"exact"`), or never (`"as_rendered"`).',
    ] = "as_served"
    ignore: Annotated[
        str | Collection[str],
        "What is left out on purpose: columns and keys by their names, the 'reasoning', 'tools' or 'documents' that "
        "the template does not show, and the 'characters' that the vocabulary lacks.",
    ] = ()
    preferences: Annotated[
        bool,
        "Read each row as a chosen and a rejected answer, or as one answer with its label. The row gives a group of "
        "examples, which always stay in one row of a batch. `max_len` then bounds a group's tokens together, and a "
        "longer group is dropped whole.",
    ] = False
    share_prefixes: Annotated[
        bool, "Count a group's prompt once towards `max_len`, for batches that are made with shared prefixes."
    ] = False
    extras: Annotated[
        Sequence[str],
        "The columns whose numbers become keys of each batch, such as advantages or old log-probabilities. Each holds "
        "one number for the row, or one number or `k` numbers for each token.",
    ] = ()
    roles: Annotated[
        Mapping[str, str] | None, 'For each of your own names of a role, the role. One is `{"narrator": "system"}`.'
    ] = None
    media_folder: Annotated[
        str | os.PathLike[str] | None, "Where the paths of media start; by default in the data file's folder."
    ] = None
    allow_urls: Annotated[bool, "Download media that are given as URLs."] = False
    allow_any_path: Annotated[bool, "Read media that lie outside the media folder."] = False
    steps: Annotated[
        Sequence[Any],
        "Your own functions on a Conversation, each giving one, several or `None`. What a step or a maker gives must "
        "depend on its row alone.",
    ] = ()
    out: Annotated[
        str | os.PathLike[str] | None,
        "A local folder or an fsspec URL to write to and read from. An unchanged call opens it at once.",
    ] = None
    storage_options: Annotated[Mapping[str, Any] | None, "For a URL as `out`, its file system's arguments."] = None
    version: Annotated[
        str | None,
        "Your name for what your own maker and steps do, so that the folder can be reused. Without one, they are run "
        "again each time.",
    ] = None
    workers: Annotated[
        int | _Map,
        "How many processes work at once. It may be `turnpack_adapters.ray.RayWorkers`. The result is the same.",
    ] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("preferences", self.preferences, (False, True))
        if self.preferences and self.train_on == "all":
            raise ValueError(
                explain(
                    "With {preferences} only what follows the prompt is trained. Leave out {train_on}.",
                    preferences=True,
                    train_on="all",
                )
            )
        if self.storage_options and self.out is None:
            raise ValueError(
                explain("{storage_options=} is for a URL as {out=}. fsspec's own configuration applies to the data.")
            )


@dataclass(frozen=True)
class PrepareCall(PrepareOptions):
    data: Annotated[Any, "As for `source`."]
    chat: Annotated["turnpack.ChatFormat", "The model's format."]


@dataclass(frozen=True)
class DecontaminateCall(ReadOptions):
    data: Annotated[
        Any,
        "The evaluation set: texts, what `source` takes, with rows of any shape, or a dict or list of such sets. "
        "It is read at once, with all its splits and configs unless you name one.",
    ] = None
    n: Annotated[int, "How many words in a row make a match.", 1] = 13
    _: KW_ONLY
    fields: Annotated[
        str | Sequence[str] | None,
        "The columns to compare with, each of which also counts whole where it is shorter than `n` words. By default "
        "all but system prompts and tools are compared, and only the question counts whole.",
    ] = None


@dataclass(frozen=True)
class SplitCall(Options):
    corpus: Annotated["turnpack.Corpus", "What to split."]
    _: KW_ONLY
    validation: Annotated[float, "The share of the validation part."] = 0.05
    test: Annotated[float, "The share of the test part."] = 0.0
    seed: Annotated[int, "Chooses the rows.", 0] = 0
    by: Annotated[
        str | None,
        'What stays together instead: a `"row"` with its duplicates, all rows with one first user message '
        '(`"prompt"`), or all with one value in the column of this name. The shares are then of the rows, the prompts '
        "or the values, and each has its side by itself and the seed alone.",
    ] = None


@dataclass(frozen=True)
class MixCall(Options):
    corpora: Annotated[Mapping[str, "turnpack.Corpus"], "The sources by name."]
    weights: Annotated[Weights | None, "Their shares, in any unit. By default each source is there once."] = None
    _: KW_ONLY
    by: Annotated[Literal["examples", "tokens"], "Whether the shares are of examples or of trained tokens."] = (
        "examples"
    )
    size: Annotated[
        int | None, "Examples in the mixture, and so in one epoch. By default the fewest that leave no example out."
    ] = None
    seed: Annotated[int, "Chooses the examples that fill a share.", 0] = 0
    phases: Annotated[
        Sequence[Mapping[str, Any]] | None,
        'In place of `weights` and `size`, a list of `{"weights": ..., "size": ...}` that a run goes through in order. '
        "A phase may leave a source out. Each source goes on where the phase before left it.",
    ] = None


_STEP_SIZE = (
    'Samples in a step over all ranks. They are packs under `"balanced"` and `"offline"`, else examples. A '
    "preference group counts as one example."
)
_Element: TypeAlias = Example | Examples | None
_Align: TypeAlias = Annotated[int, "Each example takes a multiple of this many slots; see `alignment`.", 1]
_MaxSegments: TypeAlias = Annotated[int | None, "The most examples in a row.", 1]
_PadId: TypeAlias = Annotated[int | None, "The token on padding; by default the corpus's, else 0.", 0]
_SharePrefixes: TypeAlias = Annotated[
    bool,
    "Examples in a row that start alike share those slots, and packs are planned to make use of that. A batch then "
    "has `example_ids` and `subtree_end` in place of `segment_ids`.",
]


@dataclass(frozen=True, kw_only=True)
class PackOptions(Options):
    """Which examples share a row of `pack`."""

    seq_len: Annotated[int, "The width of a row, and the longest example allowed.", 1]
    align: _Align = 1
    max_segments: _MaxSegments = None
    share_prefixes: _SharePrefixes = False
    pad_id: _PadId = None
    media: Annotated[bool, "Allows images, audio and video. Batch such rows with `batch_fn=stack_rows`."] = False
    packing: Annotated[
        Literal["balanced", "offline"], "For a corpus, as in `batches`. Balanced packs are drawn anew in each epoch."
    ] = "balanced"
    seed: Annotated[int, "For a corpus, fixes the packs and their order.", 0] = 0
    window: Annotated[int, "For a stream, how many examples it holds to choose from.", 1] = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        require_geometry(self.seq_len, self.align)
        _require_flag("share_prefixes", self.share_prefixes)


@dataclass(frozen=True)
class PackCall(PackOptions):
    examples: Annotated[Iterable[_Element], "A Corpus, or a list or Grain dataset whose elements are Examples."]


@dataclass(frozen=True, kw_only=True)
class BatchOptions(Options):
    """Which examples are in each row of a run, and where."""

    seq_len: Annotated[int, "The longest example allowed, and the width of a batch except under 'in_batch'.", 1]
    global_batch_size: Annotated[int, _STEP_SIZE, 1]
    packing: Annotated[
        Packing,
        "What a row holds. It is a pack that is drawn anew in each epoch and placed so that all ranks finish a step "
        'together (`"balanced"`), a best-fit pack that is the same in every epoch (`"offline"`), `micro_batch_size` '
        'examples (`"in_batch"`), or one (`"none"`).',
    ] = "balanced"
    micro_batch_size: Annotated[int | None, "Examples in a row under 'in_batch'; by default all of the rank's.", 1] = (
        None
    )
    seed: Annotated[int, "Fixes the order, which is new in each epoch.", 0] = 0
    shuffle: Annotated[
        bool, "If false, every epoch is the same, whatever the seed. Only unpacked examples keep their own order."
    ] = True
    epochs: Annotated[int | None, "Passes over the data; `None` is endless.", 1] = 1
    steps: Annotated[int | None, "The length of the run in steps, instead of `epochs`.", 1] = None
    samples: Annotated[int | None, "The length of the run in samples, instead of `epochs`.", 1] = None
    drop_remainder: Annotated[bool, "Drop an incomplete last step, instead of completing it with empty rows."] = False
    rank: Annotated[int, "Which block of each step this is.", 0] = 0
    world_size: Annotated[int, "The number of data-parallel ranks.", 1] = 1
    align: _Align = 1
    max_segments: _MaxSegments = None
    pad_to_longest: Annotated[bool, "Under 'none', make a batch only as wide as its longest example."] = False
    dense_cost: Annotated[
        float,
        "An example of n tokens is taken to cost this times n, plus n squared. It is the length at which attention "
        'takes as long as the rest of the model, and the default suits an 8B model. `"balanced"` evens out that cost.',
    ] = DENSE_COST
    share_prefixes: _SharePrefixes = False
    steps_per_epoch: Annotated[
        int | None,
        "In place of `global_batch_size`, divide the examples into exactly so many steps. Every step and every rank "
        "gets about the same work, in the same number of rows, which is a multiple of `micro_batch_size`.",
        1,
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_geometry(self.seq_len, self.align, self.max_segments)
        if self.steps_per_epoch and self.packing == "in_batch":
            raise ValueError(explain("{steps_per_epoch=} makes its own rows. Leave out {packing}.", packing="in_batch"))
        if isinstance(self.dense_cost, numbers.Integral) and not isinstance(self.dense_cost, bool):
            object.__setattr__(self, "dense_cost", int(self.dense_cost))
        _require_dense_cost(self.dense_cost)
        _require_flag("share_prefixes", self.share_prefixes)
        if (self.epochs not in (1, None)) + (self.steps is not None) + (self.samples is not None) > 1:
            raise ValueError("Give the length of the run as only one of epochs, steps and samples.")
        for name in "seq_len", "global_batch_size":
            if getattr(self, name) >= 2**31:  # attention's offsets are int32
                raise ValueError(argument(name, getattr(self, name)) + f" is too large: it must be below {2**31:,}.")
        if self.rank >= self.world_size:
            raise ValueError(explain("rank={} must be below {world_size}.", self.rank, world_size=self.world_size))
        if self.global_batch_size % self.world_size:
            raise ValueError(
                explain(
                    "{world_size} must divide {global_batch_size}.",
                    world_size=self.world_size,
                    global_batch_size=self.global_batch_size,
                )
            )
        if self.samples_per_rank % (self.micro_batch_size or 1):
            raise ValueError(
                explain(
                    "{micro_batch_size} must divide a rank's {} samples ({global_batch_size} / {world_size}).",
                    self.samples_per_rank,
                    micro_batch_size=self.micro_batch_size,
                )
            )
        self.require_room_for(1)
        if self.pad_to_longest and self.is_packed:
            raise ValueError(
                explain(
                    "{} packs are {seq_len} wide. Use {pad_to_longest} with {packing}.",
                    self.packing.capitalize(),
                    packing="none",
                )
            )

    def require_room_for(self, group_size: int) -> None:
        """Refuses `max_segments` if a row of samples with this many examples each would exceed it."""
        examples = self.samples_per_row * group_size
        if examples > (self.max_segments or examples):
            raise ValueError(
                explain(
                    "A row of {} examples exceeds {max_segments}. Lower {micro_batch_size}.",
                    examples,
                    max_segments=self.max_segments,
                )
            )

    @property
    def is_packed(self) -> bool:
        """Whether a sample is a pack that is planned ahead, and not an example or a group."""
        return self.packing in ("offline", "balanced")

    @property
    def samples_per_rank(self) -> int:
        """Samples in one rank's part of a step."""
        return self.global_batch_size // self.world_size

    @property
    def samples_per_row(self) -> int:
        return (self.micro_batch_size or self.samples_per_rank) if self.packing == "in_batch" else 1

    @property
    def width(self) -> int | None:
        """The width of every batch, if it is fixed."""
        return None if self.packing == "in_batch" or self.pad_to_longest else self.seq_len

    def total_samples(self, per_epoch: int) -> int | None:
        """Samples in the whole run, if it ends."""
        if self.steps is not None:
            return self.steps * self.global_batch_size
        total = self.samples or (self.epochs and self.epochs * per_epoch)
        return total - total % self.global_batch_size if total and self.drop_remainder else total


@dataclass(frozen=True)
class BatchesCall(BatchOptions):
    examples: Annotated[Iterable[_Element], "A Corpus, or a list or Grain chain whose elements are Examples."]
    _: KW_ONLY
    global_batch_size: Annotated[int | None, _STEP_SIZE, 1] = None  # type: ignore[assignment]
    pad_id: _PadId = None
    store_plan: Annotated[
        bool,
        "Keep the plan in the corpus's folder, where every rank and every later call with these settings maps it and "
        "need not work it out. The batches are the same.",
    ] = False

    def __post_init__(self) -> None:
        if (self.global_batch_size is None) == (self.steps_per_epoch is None):
            raise TypeError(explain("Give the size of a step as either {global_batch_size=} or {steps_per_epoch=}."))
        if self.global_batch_size is None:  # the least that a step can have, until the plan tells
            Options.__post_init__(self)
            object.__setattr__(self, "global_batch_size", self.world_size * (self.micro_batch_size or 1))
        super().__post_init__()
