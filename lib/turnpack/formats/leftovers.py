"""What one value of a leftover field is, as far as its own row can show.

A name can only show a field to be harmless. The harmful ones are found by their values.
"""

import enum
import fnmatch
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from turnpack.coerce import SCALARS, THOUSANDS, as_number, is_image, is_list, is_object, says_nothing, unquoted, word
from turnpack.formats.messages.providers import STOP_KEYS, is_finished
from turnpack.formats.ordinary import LABELS
from turnpack.formats.record import LISTS, Settled
from turnpack.formats.token_ids import IDS, holds_ids
from turnpack.limits import brief
from turnpack.media.sources import media_parts

_BETWEEN_WORDS = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])")

# Whatever these hold, it is about the row, or a setting of the request that made it, or an answer that was not chosen.
_METADATA = """
    *_metadata metrics usage title tags keywords license url avatar* favicon thumb thumbnail* user_agent embedding*
    *logprobs *log_probs *logps *routed_experts token_type_ids attention_mask skip_prompt_formatting cached cache_hit
    temperature top_p top_k *_penalty stream store stop tool_choice parallel_tool_calls *_config *_configs *_params
    rejected rejected_messages *rejected_response response_rejected non_preferred_* original_answers original_question
    orig_question orig_answer reference_answer expected_answer ground_truth meta metadata
"""
METADATA = ("meta", "metadata", "info", "extra", "extra_info", "extra_fields")
"""An object of such a name is about its row, so it may hold any text that the answers do not rest on."""
# These begin or end the name of an id, a source, a date, a count or a category, or are the whole of it.
_FIRST_WORDS = "n num number id index unnamed tokens difficulty chosen rejected"
_LAST_WORDS = """
    id idx index uid uuid guid identifier key hash sha fingerprint no number version seed source dataset subset origin
    url uri link path file filename author user name model generator date time timestamp at created updated year month
    day ms seconds duration latency cost price usd len size tokens words chars unit characters turns round steps views
    width height fps type kind class category categories subcategory topic subtopic subject domain tag genre lang
    language locale country chosen rejected s sec bytes rev revision licence copyright annotator rater worker region
    department dept style tone register city sprache idioma langue lingua язык 语言 言語 autor auteur автор 作者 quelle
    fuente fonte источник 来源 thema tema тема kategorie numero número numéro nombre categoria categoría catégorie номер
    категория 序号 字数 类别 分类 标签 priority quantity qty quarter week minute hour
"""
_ENDINGS = ("count", "length", "anzahl", "nummer", "nr", "编号", "番号", "번호")  # of compound words
_NAMES = """
    turn step position order seq sequence page pages line row part chunk shard batch epoch level difficulty age
    conversation chat session thread group family cluster chapter section grade_level env environment weekday lat lon
    latitude longitude region country category department dept product branch shop team area tier severity amount
"""

# Columns that tell a widely used data set, and the others that are harmless beside them.
_PUBLISHED = {
    "conversations source score": "score",  # FineTome
    "skip_prompt_formatting": "custom_instruction system_prompt hash",  # OpenHermes
    "openai_moderation": "*_moderation toxic redacted header",  # WildChat, LMSYS-Chat
    "instruct_reward": "*_reward intent knowledge *quality* *explanation min_* repeat_count other_* *guard*",  # Magpie
    "reward_model_score conversation_tokens": "reward_model_score quality",  # Magpie-Ultra
    "langdetect": "label reward",  # Infinity-Instruct
    "correctness_math_verify": "correctness_* generations is_reasoning_complete finish_reasons",  # OpenR1-Math
    "generated_token_count correct": "correct",  # OpenThoughts, verified
    "full_topic subtopic": "prompt completion *topic",  # SmolTalk's everyday conversations
    "prompt messages constraints": "constraints",  # Tulu 3's personas
    "category subcategory task": "task",  # Hermes function calling
    "sha1 seed concepts": "prompt seed concepts",  # Self-OSS-Instruct
    "generation_algorithm": "llm_judgement unit_tests tests_execution_status average_test_score",  # OpenCodeInstruct
    "input output solution dataset": "solution",  # OpenCodeReasoning
    "answer_from human_verified": "human_verified task_type domain copyright",  # COIG
    "labelling_model": "*labelling* generations order rating rationale status original_* in_gsm8k_train",  # distilabel
    "completion label rating": "rating",  # KTO mix
    "raw_index seed": "seed",  # Magicoder
    "uuid generator reasoning metadata": "metadata",  # Nemotron's post-training sets
    "alphanum_fraction": "alphanum_fraction",  # The Stack
    "language_score": "*score top_langs",  # FineWeb, FineMath
}


class Trust(enum.IntEnum):
    """What the name of a field says for it."""

    NONE = 0
    PARTLY = 1  # it may hold any numbers and short texts
    WHOLLY = 2


@functools.lru_cache(4096)
def trust_in(name: str) -> Trust:
    words = [found.lower() for found in _BETWEEN_WORDS.split(name[:100]) if found] or ["index"]
    if _matches(whole := "_".join(words), _METADATA.split()):
        return Trust.WHOLLY
    ends_known = any(w in _LAST_WORDS.split() or w.endswith(_ENDINGS) for w in (words[-1], words[-1].removesuffix("s")))
    is_known = ends_known or words[0] in _FIRST_WORDS.split() or whole.removesuffix("_code") in _NAMES.split()
    return Trust.PARTLY if is_known and words[0] not in ("is", "has") else Trust.NONE


@functools.lru_cache(256)
def known_harmless(columns: tuple[Any, ...], patterns: frozenset[str] = frozenset()) -> frozenset[str]:
    """The names that match a format's patterns, or that a data set with these columns is known to have."""
    published = [known for marks, known in _PUBLISHED.items() if set(marks.split()).issubset(columns)]
    every = [*patterns, *" ".join(published).split()]
    return frozenset(every).union(name for name in columns if isinstance(name, str) and _matches(name, every))


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


_HAN = "\u3040-\u30ff\u3400-\u9fff"  # scripts that are written without spaces
_THAI = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_WORDS = re.compile(rf"[{_HAN}]{{1,2}}|[{_THAI}]{{1,5}}|[^\s{_HAN}{_THAI}]+")
_TERMS = re.compile(rf"[{_HAN}]|[^\W{_HAN}]+")
_ENDS = tuple(".!?。！？؟।…")
_STOPPED = re.compile("stop|end|eos", re.IGNORECASE)  # a reason such as "completed" may be an order's status
_POINTER = re.compile(r"\W*[A-Ha-h0-9]\W*")
_SEPARATOR = re.compile(r"[|;,、，\n]")  # of options in one text
_MEDIA = re.compile(
    r"^data:(image|audio|video)/|\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|mov|mkv|webm)$"
)
_LETTER = re.compile(r"\b[A-H]\b(?! [a-z])")  # of an option, within a longer answer
_NOT_PROSE = re.compile(r"\n|\w\^\w|\s[+*=]\s|\bA\).+\bB\)")  # code, a formula, a table or lettered options
_YEAR, _FILE = re.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)"), re.compile(r"^\S*[/\\].*\w\.[a-z]{2,5}$")
_OUT_OF = re.compile(r"(\d[\d.,]*) ?(?:%|(?:/|out of|of|von|sur|de|из) ?(?:5|10|100)|stars?|[★⭐分点점])")
_WORD_OR_TWO = re.compile(rf"(?:[\w/:+.=&?-]* )?[\w/:+.=&?-]*(?<![.?])|[{_HAN}]{{1,4}}", re.ASCII)
_SENTENCE, _LONG = 7, 200  # words, characters
_MOST_ITEMS = 256


class Kind(enum.StrEnum):
    """The last few are harmful in themselves, and are worded for an error. The others must be compared."""

    ORDINARY = "ordinary"
    SETTLED = "settled"
    ABSENT = "absent"
    FLAG = "flag"
    NUMBER = "number"
    WORD = "word"
    PHRASE = "phrase"
    FINISHED = "finished"
    SPEAKER = "speaker"
    TEXT = "text that the model would not see"
    LIST = "a list that the model would not see"
    OPTION = "one of the options that the answer chooses from"
    NUMBERS = "numbers that may say what is trained"
    MEDIA = "media that the model would not see"
    TOOLS = "tools that the model would not be offered"
    RIVAL = "a second value for something that another column gave"
    VERDICT = "a verdict that marks the answer as bad"

    @property
    def is_harmful(self) -> bool:
        return " " in self


@dataclass(slots=True)
class Beside:
    """What a leftover field stands beside. `Row` describes `passage` and `rivals`."""

    conversation: Mapping[str, Any]
    passage: str | None
    rivals: frozenset[str] = frozenset()
    _texts: tuple[list[str], list[str]] | None = None

    @property
    def texts(self) -> tuple[list[str], list[str]]:
        """What the model reads, and what it says."""
        row = self.conversation
        if "messages" not in row:
            return [word(row.get("prompt") or row.get("text"))], [word(row.get("completion"))]
        if self._texts is None:
            self._texts = [], []
            for message in row["messages"]:
                parts = [{"text": content}] if isinstance(content := message["content"], str) else content
                said = [*(part.get("text", "") for part in parts), message.get("reasoning_content")]
                self._texts[message["role"] == "assistant"].extend(filter(None, said))
        return self._texts

    @property
    def is_whole(self) -> bool:
        """Whether the row is plain text, ids, or messages that end with their answer, and so needs nothing else."""
        messages = self.conversation.get("messages")
        return self.passage is None and not (messages and messages[-1]["role"] == "user")

    def is_copy(self, text: str) -> bool:
        """Whether the text is within a message or nearly so, or is the messages with a template's wording."""
        asked, answered = self.texts
        if any(text.strip() in said for said in (*asked, *answered)):
            return True
        if len(terms := _terms(text)) >= _SENTENCE and len(terms - _terms(" ".join(asked))) <= len(terms) / 10:
            return True
        lines = [line.strip() for said in asked[-1:] for line in said.splitlines()]
        quoted = [said for said in answered if said.strip() in text]
        is_whole_chat = self.passage is None and len(quoted) == len(answered)
        has_little_else = is_whole_chat or len(text) - sum(map(len, (*asked, *quoted))) < 2 * _LONG
        return sum(map(len, lines)) > 10 and has_little_else and all(line in text for line in lines)

    def is_drawn_on(self, text: str, share: float) -> bool:
        """Whether the answers and the text have this share of their words in common, but for the prompt's."""
        asked, answered = (_terms(" ".join(texts)) for texts in self.texts)
        ours, theirs = answered - asked, _terms(text) - asked
        return len(ours & theirs) >= max(share * min(len(ours), len(theirs)), 1)

    def chooses_from(self, items: Sequence[str]) -> bool:
        """Whether a short answer is a letter, a digit or one of the items."""
        if len(items) < 2 or len(said := _terms(answer := "".join(self.texts[1][-1:]))) > _SENTENCE:
            return False
        return bool(_POINTER.fullmatch(answer)) or any(terms and terms <= said for terms in map(_terms, items))


def are_plainly_harmless(columns: Mapping[Any, Any], beside: Beside) -> bool:
    """A fast path for one row: whether each column is a number, a word or two, metadata, or the text of a message."""
    said = [message["content"] for message in beside.conversation.get("messages", ())]
    for name, cell in columns.items():
        is_said = type(cell) is str and cell in said
        if not is_said and (name in beside.rivals or not is_plain(name, cell)) and not says_nothing(cell):
            return False
    return _are_plain_names(tuple(columns))


def is_plain(name: Any, value: Any, depth: int = 2) -> bool:
    if type(value) is str and len(value) < _LONG and _WORD_OR_TWO.fullmatch(value):
        if "." not in value or not _is_media(value):
            return True
    elif type(value) in SCALARS and type(value) is not str:
        return (value or 0) >= 0
    if type(name) is Settled or (name not in METADATA and trust_in(word(name)) is Trust.WHOLLY):
        return True
    return depth > 0 and has_fields(value) and all(is_plain(key, inner, depth - 1) for key, inner in value.items())


@functools.lru_cache(256)
def _are_plain_names(names: tuple[Any, ...]) -> bool:
    """Whether none is a verdict, and no two may be options."""
    return len({word(name)[:-1] for name in names}) == len(names) and {*LABELS}.isdisjoint(names)


def kind_in_metadata(name: str, value: Any, trust: Trust, beside: Beside) -> Kind:
    """Marks count there as anywhere. Other values do only if an answer chooses from them, or says little else."""
    kind = kind_of(name, value, trust, beside)
    if kind in (Kind.TEXT, Kind.LIST) and trust is Trust.NONE and not name.endswith(("answer", "solution")):
        texts = _texts_in(value)
        if beside.chooses_from(texts) or any(beside.is_drawn_on(text, 2 / 3) for text in texts):
            return kind
    return Kind.ORDINARY if kind.is_harmful or kind in (Kind.WORD, Kind.PHRASE) else kind


def kind_of(name: str, value: Any, trust: Trust, beside: Beside) -> Kind:
    """`value` is decoded, if it was JSON text. `None` stands for a key that a message lacks."""
    if type(name) is Settled or value is None or trust is Trust.WHOLLY:
        return Kind.ABSENT if value is None else Kind.SETTLED if type(name) is Settled else Kind.ORDINARY
    if name in LABELS and number_in(value) == 0:
        return Kind.VERDICT
    if _is_tool(value):
        return Kind.TOOLS
    if isinstance(value, bool | np.bool_) or word(value).strip().lower() in ("true", "false"):
        return Kind.FLAG
    if is_list(value := list(value.values()) if _is_lettered(value) and value else value):
        return _kind_of_list(name, value, trust, beside)
    if name in beside.rivals and name not in LISTS:  # which may be the id of a conversation
        return Kind.ORDINARY if isinstance(value, str) and beside.is_copy(value) else Kind.RIVAL
    if _is_option(name, beside):
        return Kind.OPTION
    if (number := number_in(value)) is not None:
        if trust is not Trust.NONE:
            return Kind.ORDINARY
        return Kind.NUMBERS if number < 0 and holds_ids(beside.conversation) else Kind.NUMBER  # such as an advantage
    if _is_media(value):
        return _kind_of_media(beside)
    is_text = isinstance(value, str) and not holds_ids(beside.conversation)
    return _kind_of_text(name, value.strip(), trust, beside) if is_text else Kind.ORDINARY


def _kind_of_text(name: str, text: str, trust: Trust, beside: Beside) -> Kind:
    is_reason = name.rpartition(".")[2] in STOP_KEYS or (_STOPPED.match(text) and is_finished(text))
    if is_reason and name not in STOP_KEYS:
        return Kind.FINISHED
    if text.lower() in ("assistant", "agent") and "text" in beside.conversation and not any(beside.texts[1]):
        return Kind.SPEAKER
    if _is_needed(text, trust, beside):
        return Kind.TEXT
    if trust is not Trust.NONE or beside.passage is None or beside.is_copy(text):
        return Kind.ORDINARY
    if beside.chooses_from(_SEPARATOR.split(text)):
        return Kind.TEXT
    if _is_title(text):
        return Kind.ORDINARY
    return Kind.PHRASE if len(_WORDS.findall(text)) > 2 else Kind.WORD if text.isalpha() else Kind.ORDINARY


def number_in(value: Any) -> float | None:
    """Also from a spreadsheet that writes commas between thousands, `90%` or `4/5`."""
    if isinstance(value, str | Decimal):
        value = share[1] if (share := _OUT_OF.fullmatch(str(value))) else str(value)
        value = value.replace(",", "") if THOUSANDS.fullmatch(value) else value
    number = as_number(value)
    return float(number) if number is not None and abs(number) < 1e300 else None


def _is_needed(text: str, trust: Trust, beside: Beside) -> bool:
    """A bare question may need any sentence. A whole prompt needs only what is long, or what its answers draw on."""
    words = len(_WORDS.findall(text := text.strip(), 0, 2 * _LONG))
    is_sentence = words >= _SENTENCE or (words > 1 and text.endswith(_ENDS)) or text.endswith("?")
    is_sentence = is_sentence or (trust is Trust.NONE and _NOT_PROSE.search(text) is not None)
    if (words < 3 and not is_sentence) or beside.is_copy(text):
        return False
    if _is_title(text) and not beside.is_drawn_on(text, 1 / 3):
        return False
    if beside.is_whole:
        return is_sentence and (len(text) > _LONG or (trust is Trust.NONE and beside.is_drawn_on(text, 1 / 3)))
    if trust is Trust.NONE:
        return is_sentence or beside.is_drawn_on(text, 1)
    return is_sentence and (len(text) > _LONG or beside.is_drawn_on(text, 2 / 3 if text.endswith(_ENDS) else 1))


def _is_title(text: str) -> bool:
    """A name, a title or a licence capitalises most of its words, unlike prose. A date and a file's name count too."""
    has_year = _YEAR.search(text) is not None
    is_sentence = text.endswith(_ENDS) and not has_year and not text.istitle()
    if len(text) > _LONG or is_sentence or text.endswith("?") or _NOT_PROSE.search(text):
        return False
    words, numbers = re.findall(r"[^\W\d_]{2,}", text), re.findall(r"\d+", text)
    if _FILE.search(text) or (has_year and len(numbers) > 1 and len(_WORDS.findall(text)) <= 2.5 * len(numbers)):
        return True
    return sum(found[0].isupper() and found[1].islower() for found in words) >= 0.6 * len(words)


def _kind_of_list(name: str, items: Any, trust: Trust, beside: Beside) -> Kind:
    row, texts = beside.conversation, _texts_in(items)
    if _is_media(items[0]) or any(map(_is_media, texts)):
        return _kind_of_media(beside)
    if not texts and name not in beside.rivals:
        ids = [len(cell) for column in (*IDS, "tokens") if is_list(cell := unquoted(row.get(column)))]
        is_on_ids = len(items) in (*ids, sum(ids)) and name != "input_ids"
        return Kind.NUMBERS if is_on_ids or (trust is Trust.NONE and "text" not in row) else Kind.ORDINARY
    if holds_ids(row):
        return Kind.ORDINARY
    if _is_tool(items[0]):
        return Kind.TOOLS
    if name in beside.rivals:
        return Kind.ORDINARY if all(map(beside.is_copy, texts)) else Kind.RIVAL
    if any(_is_needed(text, trust, beside) for text in texts):
        return Kind.LIST
    if trust is not Trust.NONE or all(map(beside.is_copy, texts)):
        return Kind.ORDINARY
    are_tags = beside.passage is None or len(texts) < 2 or not any(text[:1].isupper() for text in texts)
    is_explained = len(_WORDS.findall("".join(beside.texts[1]), 0, _LONG)) > 2 * _SENTENCE
    are_names = all(_is_title(text) and (is_explained or " " in text) for text in texts)
    if are_names and not are_tags:  # such as authors or topics, unless an answer may refer to one
        are_tags = not any(map(_LETTER.search, beside.texts[1])) and not any(beside.is_drawn_on(t, 1) for t in texts)
    return Kind.ORDINARY if are_tags and not beside.chooses_from(texts) else Kind.LIST


def has_fields(value: Any) -> bool:
    """Whether it is an object whose keys are fields of their own, and no tool, file or set of options."""
    return is_object(value) and not (_is_tool(value) or _is_media(value) or _is_lettered(value))


def _is_lettered(value: Any) -> bool:
    return is_object(value) and all(_POINTER.fullmatch(word(key)) and word(value[key]) for key in value)


def _is_tool(value: Any) -> bool:
    keys = () if not is_object(value) else value["function"] if is_object(value.get("function")) else value
    return "name" in keys and ("parameters" in keys or "input_schema" in keys)


def _is_option(name: str, beside: Beside) -> bool:
    """Options may stand in a column each, whose names differ in their last letter or digit."""
    if beside.passage is None or not _POINTER.fullmatch(name[-1:]):
        return False
    family = [word(cell) or brief(cell) for other, cell in beside.conversation.items() if word(other)[:-1] == name[:-1]]
    return beside.chooses_from(family) and not all(map(beside.is_copy, family))


def _is_media(value: Any) -> bool:
    if isinstance(value, str):
        return _MEDIA.search(value[:20] + value[-6:].lower()) is not None
    return isinstance(value.get("bytes"), bytes) if is_object(value) else is_image(value)


def _kind_of_media(beside: Beside) -> Kind:
    """Beside plain text, and in a row that has its media, the name of a file is a source."""
    messages = beside.conversation.get("messages", ())
    return Kind.MEDIA if messages and not any(media_parts(messages)) else Kind.ORDINARY


def _texts_in(value: Any) -> list[str]:
    return [leaf for leaf in itertools.islice(_leaves(value, 0), _MOST_ITEMS) if isinstance(leaf, str)]


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if depth < 4 and (is_list(value) or isinstance(value, Mapping)) and len(value):
        is_message = isinstance(value, Mapping) and ("role" in value or "from" in value)
        items = [value.get("content", value.get("value"))] if is_message else value
        for item in items.values() if isinstance(items, Mapping) else items:
            yield from _leaves(item, depth + 1)
    else:
        yield value


def _terms(text: str) -> set[str]:
    return set(_TERMS.findall(text.lower()))
