"""A tokenizer as JSON, and what its vocabulary cannot write.

The model's part can take tens of megabytes, so it is kept as text and never parsed whole.
"""

import dataclasses
import functools
import itertools
import json
import re
import unicodedata
from dataclasses import dataclass
from typing import Any, Self

import xxhash
from tokenizers import AddedToken, Tokenizer

_MODEL, _VOCABULARY = ',"model":', ',"vocab":'
_EMPTY_MODEL = '{"type":"BPE","vocab":{},"merges":[]}'
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_CONTROLS = [chr(code) for code in (*range(0x20), *range(0x7F, 0xA0))]
_RARE = "\u1f00\ua66e\U0001d11e\U0002a6d6"  # a vocabulary that has all of these spells them in bytes


@dataclass(frozen=True)
class Description:
    """What `tokenizer.json` holds, without what the tokenizer adds, cuts and pads.

    Attributes:
        settings: All but the model, as JSON.
        model: The model as JSON.
        vocabulary_digest: A hash of every token with its id. It is part of a corpus's fingerprint.
        vocabulary_size: The largest id plus one, added tokens included.
        loaded: The same model as an object of `tokenizers`, if this process has one. That saves building it again.
    """

    settings: str
    model: str
    vocabulary_digest: str
    vocabulary_size: int
    loaded: Any = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        """`tokenizers` writes the model last, and its type first."""
        if not isinstance(tokenizer, Tokenizer):  # some libraries put a stand-in of their own into transformers
            tokenizer = Tokenizer.from_str(tokenizer.to_str())
        text = tokenizer.to_str()
        at = text.index(_MODEL + '{"type":')
        settings = json.loads(text[:at] + "}") | {"post_processor": None, "truncation": None, "padding": None}
        model = text[at + len(_MODEL) : -1]
        ids = _vocabulary(model) | {token["content"]: token["id"] for token in settings["added_tokens"]}
        return cls(
            json.dumps(settings), model, vocabulary_digest(ids), max(ids.values(), default=-1) + 1, tokenizer.model
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Description, (self.settings, self.model, self.vocabulary_digest, self.vocabulary_size)

    def to_json(self, **changes: Any) -> str:
        """The text of a `tokenizer.json`, with these settings replaced."""
        return f"{json.dumps(json.loads(self.settings) | changes)[:-1]}{_MODEL}{self.model}}}"

    def to_tokenizer(self) -> Tokenizer:
        """A new tokenizer. Only its model may be shared with another."""
        if self.loaded is None:
            return Tokenizer.from_str(self.to_json())
        steps = Tokenizer.from_str(dataclasses.replace(self, model=_EMPTY_MODEL).to_json(added_tokens=[]))
        tokenizer = Tokenizer(self.loaded)
        for name in "normalizer", "pre_tokenizer":
            if (step := getattr(steps, name)) is not None:
                setattr(tokenizer, name, step)
        tokenizer.add_tokens([AddedToken(t["content"], **{flag: t[flag] for flag in _FLAGS}) for t in self.added])
        return tokenizer

    @functools.cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.settings.encode() + self.model.encode())

    @functools.cached_property
    def added(self) -> list[dict[str, Any]]:
        """Each added token's `id`, `content` and flags."""
        return json.loads(self.settings)["added_tokens"]

    @functools.cached_property
    def normalizers(self) -> list[dict[str, Any]]:
        return _steps(json.loads(self.settings)["normalizer"], "normalizers")

    @functools.cached_property
    def pre_tokenizers(self) -> list[dict[str, Any]]:
        return _steps(json.loads(self.settings)["pre_tokenizer"], "pretokenizers")

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The model's `type`, and the other keys that stand before its vocabulary."""
        return json.loads(self.model[: self.model.index(_VOCABULARY)] + "}")

    def vocabulary(self) -> dict[str, int]:
        """The id of each of the model's tokens. Added tokens need not be among them."""
        return _vocabulary(self.model)


def added_token(content: str, number: int, special: bool = True) -> dict[str, Any]:
    """An entry of `Description.added` that is looked for just as it is spelled."""
    return {"id": number, "content": content, **dict.fromkeys(_FLAGS, False), "special": special}


def vocabulary_digest(ids: dict[str, int]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps({token: ids[token] for token in sorted(ids)}).encode())


def _vocabulary(model: str) -> dict[str, int]:
    found, _ = json.JSONDecoder().raw_decode(model, model.index(_VOCABULARY) + len(_VOCABULARY))
    return found if isinstance(found, dict) else {token: number for number, (token, _) in enumerate(found)}


def _steps(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Flattens a normaliser or a pre-tokenizer, which may be a nested sequence."""
    if component is None:
        return []
    return [step for inner in component[key] for step in _steps(inner, key)] if key in component else [component]


class Coverage:
    """What a vocabulary cannot write: text that becomes its unknown token, or that it passes over without a token.

    Most vocabularies have a token for each byte. SmolLM2's lacks six control characters, and T5's most scripts.
    """

    def __init__(self, tokenizer: Any, description: Description) -> None:
        self._tokenizer = tokenizer
        name = getattr(tokenizer.model, "unk_token", None)
        self._unknown = description.options.get("unk_id") if name is None else tokenizer.token_to_id(name)
        self._is_missing = functools.cache(self._probe)
        self._has_bytes = not any(map(self._is_missing, _RARE))
        self._missing_controls = list(filter(self._is_missing, _CONTROLS))
        self.is_complete = self._has_bytes and not self._missing_controls
        self._has_words = description.options["type"] == "WordLevel"
        self._added = "|".join(re.escape(token["content"]) for token in description.added)

    def missing(self, text: str) -> str | None:
        """A piece of the text that its tokens would not hold, if there is one."""
        if self._has_bytes:
            for character in self._missing_controls:
                if character in text:
                    return character
            return None
        spelt = re.sub(self._added, "", text)  # an added token needs none of its characters
        others = spelt.encode().translate(None, self._present).decode()
        if not (suspects := sorted(filter(self._is_missing, set(others)))):
            return None
        if suspects[0].isascii() and not self._has_words:
            return suspects[0]
        if not self._has_words:
            text = " ".join(itertools.filterfalse(set(suspects).isdisjoint, text.split(" ")))
        encoding = self._tokenizer.encode(text)  # a whole word may be known, and a mark may join the letter before it
        if self._unknown in encoding.ids:
            return text[slice(*encoding.offsets[encoding.ids.index(self._unknown)])]
        return next(filter(self._is_passed_over, suspects), None)

    @functools.cached_property
    def _present(self) -> bytes:
        """The characters of ASCII that it has, which are most of any text."""
        return bytes(code for code in range(128) if not self._is_missing(chr(code)))

    def _probe(self, character: str) -> bool:
        return self._unknown in self._tokenizer.encode(character).ids or self._is_passed_over(character)

    def _is_passed_over(self, character: str) -> bool:
        if character in "\t\n\r" or unicodedata.category(character).startswith("Z"):
            return False
        within, without = self._tokenizer.encode(f"a{character}1"), self._tokenizer.encode("a1")
        return "".join(within.tokens) == "".join(without.tokens) and self._unknown not in within.ids
