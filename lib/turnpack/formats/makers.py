"""`columns=` and makers give a data set's own rows a shape that turnpack knows. Prompts are Megatron-Bridge's."""

import contextlib
import copy
import marshal
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from turnpack.coerce import SCALARS, as_text, decoded, is_blank, is_image
from turnpack.errors import DataError, explain, require_choice
from turnpack.formats.ordinary import COLUMNS, ORDINARY, TURN_COLUMNS, column_name
from turnpack.formats.record import LISTS, ORIGINAL, Rank, Settled, set_aside, settled
from turnpack.limits import MAX_DEPTH, MAX_IMAGE_PIXELS, listed, wrong_type
from turnpack.options import Maker
from turnpack.recurring import CANONICAL

_Row: TypeAlias = Mapping[str, Any]

_MISFITS = (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError, StopIteration)
_BOX = "\\boxed{"
_DESCRIBE = "Describe this image."
_FIXED = SCALARS | {bytes}  # nothing can change these, so they need no copy


class Watched(dict[Any, Any]):
    """A row for a user's function. A column that the function looks up counts as taken."""

    def __init__(self, row: Mapping[Any, Any], seen: set[Any]) -> None:
        self.update(row)
        self.seen = seen

    def __getitem__(self, name: Any) -> Any:
        self.seen.add(name)
        return super().__getitem__(name)

    def get(self, name: Any, default: Any = None) -> Any:
        self.seen.add(name)
        return super().get(name, default)


@dataclass(frozen=True)
class Reshape:
    """Renames a row's columns, then applies its maker. Gives `None` if the maker drops the row."""

    maker: str | Maker | None = None
    columns: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if self.maker is not None and not callable(self.maker):
            require_choice("maker", self.maker, _NAMED)
        columns = self.columns or {}
        if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in (*columns, *columns.values())):
            raise ValueError(explain("{columns=} must be a dict of names, such as {{'question': 'q', 'answer': 'a'}}."))

    def __call__(self, row: _Row, *, disposable: bool = False) -> _Row | None:
        """With `disposable`, nothing else holds the row, and the caller normalises the result before the next."""
        if self.columns:
            row = renamed(row, self.columns, choose_shape=self.maker is None)
        if self.maker is None:
            return row
        try:
            made = _own(self.maker, row, disposable) if callable(self.maker) else _NAMED[self.maker].make(_Cells(row))
        except DataError:
            raise
        except _MISFITS as error:
            raise DataError(
                f"The maker {getattr(self.maker, '__name__', self.maker)} failed with {error!r} on a row with "
                f"the columns {listed(row)}. Check that it suits this data.",
                reason="maker failed",
            ) from error
        if made is not None and not isinstance(made, Mapping):
            raise wrong_type("What the maker gave", made, "a dict, or None to drop the row")
        return made


def _own(maker: Maker, row: _Row, disposable: bool) -> _Row | None:
    """A user's maker may change the row that it is given, and may fill one dict again for every row."""
    made = maker(given := Watched(row if disposable else copied(dict(row)), set()))
    if isinstance(made, Mapping) and (made is given or not given.seen.isdisjoint(made)):
        made = settled(made, given.seen - {"messages"})
    if disposable and type(made) is dict and all(name == "messages" or type(made[name]) in _FIXED for name in made):
        return made  # normalising copies the messages
    return copied(made)


def with_defaults(
    maker: str | Maker | None, data: Any, config: str | None, split: str | None
) -> tuple[Any, str | None, str | None]:
    """Fills in a named maker's own Hub data set, and that data set's config and split."""
    named = _NAMED.get(maker) if isinstance(maker, str) else None
    if named and named.data and (data is None or (isinstance(data, str) and data == named.data)):
        return named.data, config or named.config, split or named.split
    if data is None:
        having = ", ".join(name for name, entry in _NAMED.items() if entry.data)
        raise ValueError(f"No data was given. Only these makers have a data set of their own: {having}.")
    return data, config, split


class _Cells(dict[str, Any]):
    """A row for a named maker: letter case in names does not matter, and what is used up is not kept."""

    def take(self, name: str) -> Any:
        if is_blank(self.get(key := _find(self, name) or name)):
            advice = explain("Fill it, or name your column with {columns}.", columns={name: ...})
            text = f"The maker needs `{name}`, which is empty or missing. The row's columns are: {listed(self)}. "
            raise DataError(text + advice, reason="missing column")
        return self.pop(key)

    def text(self, name: str) -> str:
        return as_text(self.take(name), f"`{name}`")


def _exchange(row: _Cells, question: Any, answer: Any, **more: Any) -> _Row:
    return row | {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **more}]}


def _of_images(row: _Cells, pictures: list[Any], question: str, answer: str) -> _Row:
    parts = [*({"type": "image", "image": picture} for picture in pictures), {"type": "text", "text": question}]
    return _exchange(row, parts, answer)


def _squad(row: _Cells) -> _Row:
    given = decoded(row.take("answers"), "`answers`")
    texts = given["text"] if isinstance(given, Mapping) else [answer["text"] for answer in given]
    answers = [texts] if isinstance(texts, str) else list(texts)
    if not answers:
        raise DataError("The question has no answer. Leave such rows out.", reason="no answer")
    row["original_answers"] = answers
    return _exchange(row, f"Context: {row.text('context')} Question: {row.text('question')} Answer:", answers[0])


def _gsm8k(row: _Cells) -> _Row:
    answer = row.text("answer")
    row["original_answers"] = [answer.rpartition("####")[2].strip()]
    return _exchange(row, f"Question: {row.text('question')} Answer:", answer)


def _openmath(row: _Cells) -> _Row:
    row["original_answers"] = [row.text("expected_answer")]
    return _exchange(row, f"Problem: {row.text('problem')} Solution:", row.text("generated_solution"))


def _openmath_thinking(row: _Cells) -> _Row:
    """The solution up to its last box is the reasoning, and the expected answer is the reply."""
    solution, answer = row.text("generated_solution"), row.text("expected_answer")
    last = solution.rfind(_BOX)
    if last >= 0 and _box_end(solution, last) is not None:
        solution = solution[:last].rstrip().removesuffix("$")
    row["original_answers"] = [answer]
    return _exchange(row, row.text("problem"), f"#### {answer}", reasoning_content=_unboxed(solution.rstrip()))


def _box_end(text: str, start: int) -> int | None:
    depth = 0
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return None


def _unboxed(text: str) -> str:
    kept: list[str] = []
    at = 0
    while (start := text.find(_BOX, at)) >= 0 and (end := _box_end(text, start)) is not None:
        kept += text[at:start], text[start + len(_BOX) : end]
        at = end + 1
    return "".join([*kept, text[at:]])


def _rdr(row: _Cells) -> _Row:
    return _of_images(row, [row.take("image")], _DESCRIBE, row.text("text"))


def _medpix(row: _Cells) -> _Row:
    return _of_images(row, [row.take("image_id")], row.text("question"), row.text("answer"))


def _cord(row: _Cells) -> _Row:
    truth = decoded(row.take("ground_truth"), "`ground_truth`")
    parse = truth["gt_parses"][0] if "gt_parses" in truth else truth["gt_parse"]
    return _of_images(row, [row.take("image")], _DESCRIBE, _markup(parse))


def _markup(value: Any) -> str:
    """JSON in the markup of the Donut model: keys in reverse order as tags, and a tag between items."""
    match value:
        case {"text_sequence": text} if len(value) == 1:
            return str(text)
        case dict():
            return "".join(f"<s_{key}>{_markup(value[key])}</s_{key}>" for key in sorted(value, reverse=True))
        case list():
            return "<sep/>".join(map(_markup, value))
        case _:
            return str(value)


def _raven(row: _Cells) -> _Row | None:
    match row.pop("images", None), row.pop("texts", None):
        case [_, *_] as pictures, [{"user": str(question), "assistant": str(answer)}, *_]:
            return _of_images(row, list(pictures), question, answer)
    return None


class _Named(NamedTuple):
    make: Callable[[_Cells], _Row | None]
    data: str | None = None
    config: str | None = None
    split: str = "train"


_NAMED = {
    "text_chat": _Named(dict),
    "chat": _Named(dict),
    "squad": _Named(_squad, "rajpurkar/squad"),
    "gsm8k": _Named(_gsm8k, "openai/gsm8k", "main"),
    "openmathinstruct2": _Named(_openmath, "nvidia/OpenMathInstruct-2", split="train_1M"),
    "openmathinstruct2_thinking": _Named(_openmath_thinking, "nvidia/OpenMathInstruct-2", split="train_1M"),
    "tulu3": _Named(dict, "allenai/tulu-3-sft-mixture"),
    "rdr": _Named(_rdr, "quintend/rdr-items"),
    "cord_v2": _Named(_cord, "naver-clova-ix/cord-v2"),
    "medpix": _Named(_medpix, "mmoukouba/MedPix-VQA"),
    "raven": _Named(_raven, "HuggingFaceM4/the_cauldron", "raven"),
}


def renamed(row: Mapping[str, Any], columns: Mapping[str, str], *, choose_shape: bool) -> dict[str, Any]:
    """A column that would hide a named one, by its name or as part of another format, is kept as `original_*`."""
    sources = dict(_source(row, ours, theirs) for ours, theirs in columns.items())
    others = {name: cell for name, cell in row.items() if name not in sources.values()}
    rivals = _rivals(sources, set(map(column_name, others))) if choose_shape else ()
    others = set_aside(others, [name for name in others if column_name(name) in sources], Settled)
    others = set_aside(others, [name for name in others if column_name(name) in rivals])
    return others | {ours: row[theirs] for ours, theirs in sources.items()}


def _source(row: Mapping[str, Any], ours: str, theirs: str) -> tuple[str, str]:
    if (name := _find(row, theirs)) is not None:
        return Settled(ours) if ours.startswith(ORIGINAL) else column_name(ours), name
    if theirs in COLUMNS and ours not in COLUMNS and (name := _find(row, ours)) is not None:
        return theirs, name  # written as for pandas' `rename`, and it can mean nothing else
    text = f"takes {ours!r} from {theirs!r}, but the row has {listed(row)}. Correct the name, or give every row that"
    raise DataError(explain("{columns=} {} column.", text), reason="missing column")


def _find(row: Mapping[str, Any], name: str) -> str | None:
    if name in row:
        return name
    return next((key for key in row if str(key).strip().lower() == name.strip().lower()), None)


def _rivals(named: Collection[str], others: set[str]) -> frozenset[str]:
    """The columns that could make the row pass for another format than the one that was named."""
    present = [
        entry for entry in ORDINARY if entry.name not in ("tree", "xLAM") and {*entry.needs} <= {*others, *named}
    ]
    entry = max(present, key=lambda entry: len(set(entry.needs) & set(named)), default=None)
    if entry is None or set(entry.needs).isdisjoint(named):
        return frozenset()
    if entry.rank is Rank.MESSAGES:
        return frozenset(LISTS).difference(entry.needs)
    if entry.rank is Rank.IDS:
        return TURN_COLUMNS | {"text"}
    has_passage = entry.needs[0] == "instruction" or (entry.name == "question" and "output" not in others)
    return TURN_COLUMNS.difference(entry.needs, ["input"] * has_passage)


def copied(value: Any, made: dict[int, Any] | None = None, depth: int = 0) -> Any:
    """A copy of containers, arrays and images, so that what a user's function changes in place changes no other row.

    Unlike `deepcopy`, it is quick, and shares any other object. It also shares what `Normalize` will refuse.
    """
    made = {} if made is None else made
    if id(value) in made or depth > 2 * MAX_DEPTH:
        return made.get(id(value), value)
    is_array = isinstance(value, np.ndarray)
    if isinstance(value, (dict, list)) or (is_array and value.dtype == object):  # as pandas holds a list from Arrow
        twin = made[id(value)] = value.copy() if type(value) in (dict, list) else copy.copy(value)
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value.flat if is_array else value):
            if type(inner) not in _FIXED:
                (twin.flat if is_array else twin)[key] = copied(inner, made, depth + 1)
    elif type(value) is tuple:
        made[id(value)] = tuple(copied(inner, made, depth + 1) for inner in value)
    elif is_array or isinstance(value, set | bytearray):
        made[id(value)] = value.copy()
    elif is_image(value) and value.width * value.height <= MAX_IMAGE_PIXELS:
        with contextlib.suppress(OSError, ValueError):
            made[id(value)] = copy.copy(value)
    return made.get(id(value), value)


def watched_copy(conversation: dict[str, Any]) -> tuple[Any, Callable[[Any], bool]]:
    """A copy of a normalised conversation, and a test of whether a value is just the same, down to types and order.

    With media or a column of other objects, nothing is taken to be the same.
    """
    messages = conversation.get("messages", ())
    of_json = ("messages", "tools", "chat_template_kwargs") if messages else ()
    is_json = all(type(cell) in _FIXED or name in of_json for name, cell in conversation.items())
    if not is_json or any(type(message["content"]) is not str for message in messages):
        return copied(conversation), lambda _: False

    def is_same(value: Any) -> bool:
        with contextlib.suppress(ValueError):  # `==` comes first, as it is safe on a value that holds itself
            return type(value) is dict and value == conversation and marshal.dumps(value, CANONICAL) == stored
        return False

    try:
        return marshal.loads(stored := marshal.dumps(conversation, CANONICAL)), is_same
    except ValueError:  # a key of another type
        return copied(conversation), lambda _: False
