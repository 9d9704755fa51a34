"""Counts the fields that nothing took, and refuses those that could change what is learnt.

A field is judged by its first different values. Samples of parts of a source add up to those of the whole, and are
judged at fixed rows, so the result depends neither on where blocks end nor on the number of workers.
"""

import datetime
import itertools
import re
import statistics
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

from turnpack.coerce import SCALARS, is_list, is_object, says_nothing, unquoted, word
from turnpack.errors import UNUSED_FIELD, DataError, explain, joined
from turnpack.formats import leftovers
from turnpack.formats.leftovers import METADATA, Beside, Kind, Trust, known_harmless, number_in, trust_in
from turnpack.formats.messages.providers import is_finished, stop_reason
from turnpack.formats.ordinary import COLUMNS, LABELS
from turnpack.formats.record import COLUMN, ORIGINAL, Leftover, Settled
from turnpack.formats.token_ids import holds_ids
from turnpack.limits import brief
from turnpack.notes import Note
from turnpack.values import Origin

Place: TypeAlias = tuple[int, str | None, int | None]
"""A row's number in the source, its file and its line."""

_KTO_LABELS = frozenset(LABELS) - {"is_correct"}
_SAMPLES, _FIELDS, _ROWS_A_CHECK = 64, 1000, 1000
_LAYOUTS = ("", "")  # the field whose values are the sets of fields that rows have
# A field that has a few values, of which one is among these, divides the rows.
_TRAINING = (
    r"train(?:ing|ings?set|set)?|entra[iî]nement|entrenamiento|trein[oa]\w*|обуч\w+|[训訓][练練]集?|学習|학습|훈련"
)
_HELD_OUT = (
    r"test(?:ing|e|set)?|valid(?:a[tczç][^\W_]+|ierung)?|val|dev|eval(?:uation)?|h[eo]ld[ _-]?out|prueba|тест\w*"
    r"|валид\w+|(?:测试|測試|验证|驗證)集?|テスト|検証|테스트|검증"
)
# Beside a word of approval any other names a fault, so the words for faults need not be complete.
_VERDICTS = re.compile(
    r"(\w+[ _-])?(ok|correct|passed|accepted|approved|bad|wrong|incorrect|invalid|failed|aborted|rejected|discarded)"
    r"|(bad|wrong|failed|rejected|not)[ _-]\w+|okay|good|excellent|pass|success|accept|keep|kept|safe|helpful|usable"
    r"|yes|no|n|poor|low|fail|failure|error|reject|unsafe|spam|junk|drop|discard|(thumbs_)?down|dislike"
    r"|\w*(truncated|incomplete|max_?tokens|token_limit)\w*|timeout|hallucinat\w+|duplicate|deleted|flagged|toxic"
    r"|nein|gut|schlecht|richtig|falsch|oui|non|bon|mauvais|faux|sí|bueno|malo|(in)?correc?to|falso|(in)?válido|não"
    r"|nee|nie|да|нет|хорошо|плохо|верно|是|否|好|差|正确|错误|合格|通过|はい|いいえ|아니오"
)
_NEGATION = re.compile(r"(?:un|dis|i[nmlr]|des|nie|not|nicht|не|不|未|无|非|불|부)[ _-]?(.+)")
_RENAMINGS = {
    Kind.FINISHED: ("If it says why the answer ended", "finish_reason"),
    Kind.MEDIA: ("If they are images", "images"),
    Kind.TOOLS: ("To offer them", "tools"),
    Kind.NUMBERS: ("If it holds a weight for each message", "weight"),
    **dict.fromkeys(
        [Kind.NUMBER, Kind.FLAG], ("If it is a weight, by which rows with 0 or false are not trained", "weight")
    ),
}


class Sample(NamedTuple):
    """One value of a field, as JSON values.

    Attributes:
        key: The value if it is short, and else what tells it from others.
        size: The characters in its row's messages, with which a count goes up.
        prompt: Beside a word, a checksum of its row's prompt. Beside a number, that prompt's characters.
    """

    holder: str
    name: str
    key: Any
    row: int
    file: str | None
    line: int | None
    kind: str
    shown: str = ""
    size: int = 0
    advice: str = ""
    prompt: int = 0


@dataclass
class Survey:
    """The samples of the leftover fields of some rows, which come in their order.

    Attributes:
        ignore: The names of the fields that are left out on purpose.
    """

    ignore: Collection[str]
    _fields: dict[tuple[str, str], dict[Any, Sample]] = field(default_factory=dict)
    _done: set[str] = field(default_factory=set)  # the columns that need no further sample
    _layouts: set[tuple[Any, ...]] = field(default_factory=set)
    _objects: dict[str, Any] = field(default_factory=dict)  # the last of each column, which is often the next too
    _rows: int = 0

    @property
    def samples(self) -> list[Sample]:
        return sorted((sample for known in self._fields.values() for sample in known.values()), key=lambda one: one.row)

    def add(self, place: Place, columns: Mapping[Any, Any], notes: Sequence[Note], beside: Beside) -> tuple[Any, ...]:
        """Samples a row's leftover columns, and the keys among its notes. Gives the columns that say something."""
        names = []
        for name, cell in columns.items():
            is_simple = cell[:1].isalnum() if type(cell) is str else type(cell) is int or type(cell) is bool
            if is_simple or not says_nothing(cell):
                names.append(name)
                if name in _KTO_LABELS and type(name) is not Settled:
                    _refuse_undesirable(name, cell, self.ignore)
                if name in self._done or (is_simple and cell in self._fields.get((COLUMN, name), ())):
                    continue
                if type(cell) is not dict or type(name) is Settled or not self._repeats(name, cell):
                    self._add(COLUMN, _spelled(name), cell, place, beside)
        layout = place[1], *names
        for key in notes:
            if isinstance(key, Leftover) and key.name not in known_harmless(tuple(columns)):
                layout += (key.name,) * (key.name not in layout)
                self._add(key.holder, _spelled(key.name), key.value, place, Beside(beside.conversation, ""))
        if layout not in self._layouts and len(self._layouts) < _SAMPLES:
            self._layouts.add(layout)
            spelled = "\n".join(map(_spelled, layout[1:]))
            self._keep(Sample("", "", f"{place[1]}\n{spelled}", *place, "", spelled))
        return tuple(names)

    def merge(self, samples: Sequence[Sequence[Any]], rows: int) -> None:
        """Adds the samples of the next `rows` rows. Raises `DataError` as soon as they show a harmful field."""
        for sample in itertools.starmap(Sample, samples):
            self._keep(sample)
        before, self._rows = self._rows, self._rows + rows
        for end in sorted({(sample.row // _ROWS_A_CHECK + 1) * _ROWS_A_CHECK for sample in self.samples}):
            if before < end <= self._rows:
                self.check(end)

    def check(self, rows: int | None = None) -> None:
        """Raises `DataError` for the fields that the first `rows` rows, or else all, show to be harmful."""
        rows = self._rows if rows is None else rows
        fields = {key: [one for one in known.values() if one.row < rows] for key, known in self._fields.items()}
        layouts = fields.pop(_LAYOUTS, [])
        if faults := [fault for samples in fields.values() if samples and (fault := _judged(samples, layouts, rows))]:
            raise _refusal(faults, self.ignore)

    def _open(self, key: tuple[str, str]) -> dict[Any, Sample] | None:
        """The samples of a field, unless it has enough."""
        if (known := self._fields.get(key)) is None and len(self._fields) < _FIELDS:
            known = self._fields[key] = {}
        return known if known is not None and len(known) < _SAMPLES else None

    def _repeats(self, name: str, cell: dict[Any, Any]) -> bool:
        if not SCALARS.issuperset(map(type, cell.values())):
            return False
        last, self._objects[name] = self._objects.get(name), dict(cell)
        return cell == last

    def _keep(self, sample: Sample) -> None:
        if (known := self._open((sample.holder, sample.name))) is not None:
            known.setdefault(sample.key, sample)

    def _add(self, holder: str, name: str, value: Any, place: Place, beside: Beside, own: str = "") -> None:
        """`own` is the last part of the name of a key within an object."""
        is_settled, known = type(name) is Settled, self._open((holder, name))
        if known and type(value) in SCALARS and value in known and not is_settled:
            return
        trust = Trust.WHOLLY if trust_in(name) is Trust.WHOLLY else trust_in(own or name.removeprefix(ORIGINAL))
        is_trusted = trust is Trust.WHOLLY and name not in METADATA
        is_ignored = name in self.ignore or name.removeprefix(ORIGINAL) in self.ignore
        if holder == COLUMN and (known is None or is_trusted or is_ignored or is_settled):  # one sample settles it
            self._done.add(name)
        if known is None or is_trusted or is_ignored:
            return
        if is_list(held := unquoted(value)) and len(held) and is_object(held[0]) and stop_reason(held[0]) is not None:
            held = held[0]  # a provider's choices
        if leftovers.has_fields(held) and not is_settled:
            if name.count(".") < 3:
                for inner, item in itertools.islice(held.items(), _SAMPLES):
                    if not says_nothing(item) and (dotted := f"{name}.{_spelled(inner)}") not in self._done:
                        self._add(holder, dotted, item, place, beside, _spelled(inner))
        elif (key := _key(name, value, place[0])) not in known:
            is_metadata = any(part in METADATA for part in name.split(".")[:-1])
            kind = (leftovers.kind_in_metadata if is_metadata else leftovers.kind_of)(name, held, trust, beside)
            asked, answered = map("".join, beside.texts) if kind in (Kind.WORD, Kind.NUMBER) else ("", "")
            prompt = zlib.crc32(ascii(asked).encode()) if kind is Kind.WORD else len(asked)
            advice, size = _advice(kind, name, beside) if holder == COLUMN and not own else "", len(asked + answered)
            known[key] = Sample(holder, str(name), key, *place, kind.value, shown(held), size, advice, prompt)


def may_be_harmful(columns: Mapping[Any, Any], notes: Sequence[Note], beside: Beside) -> bool:
    """A fast test of whether `refuse_leftovers` has anything to judge. A key may differ between a row's messages."""
    for key in notes:
        if isinstance(key, Leftover) and not (trust_in(_spelled(key.name)) and leftovers.is_plain(key.name, key.value)):
            return True
    return bool(columns) and not leftovers.are_plainly_harmless(columns, beside)


def refuse_leftovers(
    origin: Origin | None, columns: Mapping[Any, Any], notes: Sequence[Note], beside: Beside, ignore: Collection[str]
) -> None:
    """Applies the rule as far as one row can show."""
    survey = Survey(ignore)
    survey.add((0, None, None), columns, notes, beside)
    try:
        survey.check(1)
    except DataError as error:
        error.origin = origin
        raise


def _refuse_undesirable(name: str, cell: Any, ignore: Collection[str]) -> None:
    """Such a row may be skipped. A `label` of 0 may not, as it may be a class."""
    if number_in(cell) == 0 and (name != "label" or str(cell).strip().lower() == "false"):
        raise DataError(
            f"`{name}` is false, which in KTO's data marks an answer that the model should not give. "
            + explain("To keep each answer with its label, give {preferences:fix}. ", preferences=True)
            + explain("To train on the good answers alone, give {on_error}. ", on_error="skip")
            + explain("If it means something else, give {ignore}.", ignore=[*ignore, name]),
            reason=f"`{name}` is false",
        )


def shown(value: Any, *, is_item: bool = False) -> str:
    """A short sample of a value, however large it is."""
    if is_list(value) and not is_item:
        return f"[{', '.join(shown(item, is_item=True) for item in value[:3])[:150]}{', ...' * (len(value) > 3)}]"
    if is_object(value):
        return f"{{{', '.join(f'{brief(key)}: {brief(value[key])}' for key in itertools.islice(value, 3))}}}"
    return brief(_plain(value))


def _plain(value: Any) -> Any:
    """A table's own types of numbers and dates as those of JSON."""
    if isinstance(value, Decimal | datetime.date):
        return str(value)
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _spelled(name: Any) -> str:
    return name if isinstance(name, str) else brief(name)


def _key(name: str, value: Any, row: int) -> Any:
    """Long values and lists are not compared, so each row's is a new one."""
    if type(name) is Settled or value is None:
        return f"<{value is None}>"
    value = _plain(value)
    is_short = len(value) < 100 if type(value) is str else type(value) in SCALARS and abs(value) < 1e18
    return value if is_short else f"<row {row}>"


def _judged(samples: Sequence[Sample], layouts: Sequence[Sample], rows: int) -> Sample | None:
    """The sample that shows a field to be harmful, with the reason as its `kind`."""
    first, kinds = samples[0], [Kind(sample.kind) for sample in samples]
    if Kind.SETTLED in kinds:
        return None
    harmful = [sample for sample, kind in zip(samples, kinds, strict=True) if kind.is_harmful]
    if Kind.VERDICT in kinds or 4 * len(harmful) >= len(samples):
        return harmful[0]
    present = [sample for sample in samples if sample.kind != Kind.ABSENT]
    in_file = (one.shown.split("\n") for one in layouts if one.file == first.file)
    has_it = (any(f"{first.name}.".startswith(f"{name}.") for name in names) for names in in_file)
    is_sparse = Kind.ABSENT in kinds or not all(has_it)
    if _is_free_text(present, rows):
        return next(one for one in present if one.kind in (Kind.WORD, Kind.PHRASE))._replace(kind=Kind.TEXT.value)
    numeric = [sample for sample in present if sample.kind in (Kind.FLAG, Kind.NUMBER)]
    if 2 * len(numeric) > len(present):  # the others are such as "n/a"
        is_harmful = _is_score(numeric, rows) or (Kind.FLAG in kinds and is_sparse)
        reason = "a flag or score that differs between rows, and may mark some as bad"
    else:
        apart = _marked_as(present, is_sparse)
        is_harmful, reason = bool(apart), f"a mark that sets some rows apart as {apart}"
    if not is_harmful:
        return None
    advice = next((sample.advice for sample in present if sample.kind in (Kind.FINISHED, Kind.SPEAKER)), None)
    sample, examples = samples[:2][-1], ", ".join(sample.shown for sample in present[:3])
    return sample._replace(kind=reason, shown=examples, advice=advice or sample.advice * (sample in numeric))


def _is_free_text(samples: Sequence[Sample], rows: int) -> bool:
    """A category recurs. What is new in each row is text: a phrase, or a word that alone tells the prompts apart."""
    if len(samples) < max(20, min(_SAMPLES, 0.75 * rows)) or samples[-1].row - samples[0].row > 1.5 * len(samples):
        return False
    prompts = [sample.prompt for sample in samples if sample.kind == Kind.WORD]
    phrases = sum(sample.kind == Kind.PHRASE for sample in samples)
    return 2 * (phrases + len(prompts) - len({*prompts})) > len(samples)


def _marked_as(samples: Sequence[Sample], is_sparse: bool) -> str:
    """What a field of a few words says about some rows, if anything."""
    values, kinds = {word(sample.key).strip().lower() for sample in samples}, {sample.kind for sample in samples}
    are_few = bool(values) and 1 < len(values) + is_sparse <= 5
    is_unknown = are_few and trust_in(samples[0].name.rpartition(".")[2]) is Trust.NONE
    if _around(values, _HELD_OUT) & (_around(values, _TRAINING) | ({("", "")} if is_unknown else set())):
        return "held out"
    if Kind.FINISHED in kinds and len(values) <= 8 and not all(map(is_finished, values)):
        return "cut off"
    if Kind.SPEAKER in kinds and len(values) <= 5 and values & {"user", "human", "customer"}:
        return "one speaker's messages"
    are_languages = all(re.fullmatch("(?!si|ok)[a-z]{2}(-[a-z]{2})?", value) for value in values)
    pairs = (found.group(0, 1) for found in map(_NEGATION.fullmatch, values) if found and found[1] in values)
    marks = {*filter(_VERDICTS.fullmatch, values), *itertools.chain(*pairs)}
    are_signs = values != {"-"} and all(re.fullmatch(r"x|[\W_]+", value) for value in values)
    is_marked = (marks or are_signs) if is_unknown else are_few and 2 * len(marks) > max(len(values), 2)
    return "bad" if is_marked and not are_languages else ""


def _around(values: Collection[str], names: str) -> set[tuple[str, str]]:
    """What stands before and after one of these names, so that `train_sft` and `test_sft` agree."""
    words = (found for value in values for found in re.finditer(rf"(?<![^\W\d_])(?:{names})(?![^\W\d_])", value))
    return {(found.string[: found.start()], found.string[found.end() :]) for found in words}


def _is_score(samples: Sequence[Sample], rows: int) -> bool:
    """Whether numbers lie on a scale. Ids, codes, dates and counts are told apart by how their values come."""
    numbers = [number_in(sample.key) or 0 for sample in samples]
    top, steps = max(map(abs, numbers)), {after - before for before, after in itertools.pairwise(numbers)}
    if len({*numbers}) < 2 or top > 1e6:
        return False
    is_rating = {*numbers} <= {0, 1} or {*numbers} <= {1, 2, 3, 4, 5}
    if steps in ({1}, {-1}) and not is_rating and len(numbers) >= min(12, 0.75 * rows):  # they number the rows
        return False
    if all(number % 1 == 0 and number >= 0 for number in numbers) and _are_codes(samples, numbers, rows):
        return False
    # A count grows with its row, its prompt or its answers. A few numbers would match one of the three by chance.
    sizes = [*zip(*((one.size, one.prompt, one.size - one.prompt) for one in samples), strict=True)]
    varying = (own for own in sizes[: 1 if len(numbers) < 10 else 3] if len(set(own)) > 1)
    return len(numbers) < 5 or all(statistics.correlation(numbers, own) < 0.9 for own in varying)


def _are_codes(samples: Sequence[Sample], numbers: list[float], rows: int) -> bool:
    """Whether whole numbers name something. A scale ends at 10, 100 or 1,000, has round numbers, or is like Elo's."""
    low, top = min(numbers), max(numbers)
    are_in_order = len(numbers) > 2 and numbers in (sorted(numbers), sorted(numbers, reverse=True))
    if (are_in_order and top > 100) or any(re.match(r"0\d", word(sample.key)) for sample in samples):
        return True
    if top > 1000:  # ratings cross 1,000 or gather round a middle, as only years do too
        are_in_range = len(numbers) >= 20 and top < min(4 * low, 3500) and not (low > 1400 and 1950 < top < 2100)
        return not are_in_range or (low >= 1000 and statistics.stdev(numbers) > (top - low) / 4)
    fits_a_scale = top <= 10 or 50 < top <= 100 or top > 600 or all(number % 5 == 0 for number in numbers)
    if top <= 100:
        return not fits_a_scale and top % 5 > 0 and 3 * len(numbers) <= rows  # a few that recur
    never_recur = len(numbers) >= 20 and samples[-1].row - samples[0].row < len(numbers)
    return not fits_a_scale or never_recur


def _advice(kind: Kind, name: str, beside: Beside) -> str:
    """How to use a column, where one argument does it."""
    column = name.removeprefix(ORIGINAL) if name.removeprefix(ORIGINAL) in COLUMNS else name
    match kind:
        case Kind.TEXT | Kind.RIVAL | Kind.WORD | Kind.PHRASE if beside.passage:
            return explain("To make it part of the question, give {columns}.", columns={beside.passage: column})
        case Kind.SPEAKER:
            return explain("To join the rows of each conversation, name the column that they share in {group_by=}.")
        case Kind.NUMBERS | Kind.NUMBER if holds_ids(beside.conversation):
            as_extra = explain("To have it in each batch, give {extras}.", extras=[column])
            as_mask = explain(" If it is a mask, give {columns}.", columns={"loss_mask": column})
            return as_extra + as_mask if kind is Kind.NUMBERS else as_extra
        case Kind.NUMBERS if ids := [own for own in ("input_ids", "completion_ids") if own in beside.conversation]:
            return explain("To train the row's ids and not its text, give {columns}.", columns={ids[0]: ids[0]})
        case Kind.VERDICT:
            return explain("To keep each answer with its label, as KTO does, give {preferences}.", preferences=True)
    when, ours = _RENAMINGS.get(kind, ("", ""))
    return when and explain("{}, give {columns}.", when, columns={ours: column})


def _refusal(faults: Sequence[Sample], ignore: Collection[str]) -> DataError:
    first = min(faults, key=lambda fault: fault.row)
    lines = [
        f"\n  The {'column' if fault.holder == COLUMN else fault.holder + ' key'} {brief(fault.name)} holds "
        f"{fault.kind}: {fault.shown}." + (" " + fault.advice if fault.advice else "")
        for fault in faults[:20]
    ]
    names = list(dict.fromkeys([*ignore, *(fault.name for fault in faults)]))
    return DataError(
        joined("", ["Nothing uses these fields, and they could change what is learnt:", *lines, "\n"])
        + explain("A {maker=} can put them into the messages, or choose rows by them. ")
        + explain("To train without them, give {ignore:fix}.", ignore=names),
        reason=UNUSED_FIELD,
        origin=Origin(first.row, first.file, first.line),
    )
