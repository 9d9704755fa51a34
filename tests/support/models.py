"""Real tokenizers and templates."""

import functools
import importlib.util
import json
from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
STOCK = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
VARIED = [
    "cohere", "deepseek_r1_distill", "deepseekv3", "deepseekv4_1_flash", "diffusion_gemma", "gemma", "gemma4", "glm4_7",
    "glm5_1", "gptoss", "inkling", "llama3_1", "llava_next", "mistral_large_4", "muse_spark", "nemotron_3_nano",
    "olmo3_think", "phi4_mini", "qwen2_5", "qwen3", "qwen3_5_think", "smolvlm",
]  # fmt: skip
"""One stock template for each way of writing turns, calls and reasoning. The sweeps take all."""


def template(name):
    """A model's unedited chat template, as TRL ships it."""
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def tokenizer(name):
    """A Hub tokenizer. It is shared between tests, so do not change it."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def small_tokenizer(**options):
    """A new tokenizer with SmolLM2's template and its first 2,048 tokens. It loads at once, and makes small logits."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    whole = tokenizer(SMOLLM)
    named = {name: str(getattr(whole, name)) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    core = Tokenizer.from_str(_first_tokens(2048))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=whole.chat_template, **named | options)


@functools.cache
def _first_tokens(count):
    whole = json.loads(tokenizer(SMOLLM).backend_tokenizer.to_str())
    kept = {token: number for token, number in whole["model"]["vocab"].items() if number < count}
    merges = [pair for pair in whole["model"]["merges"] if "".join(pair) in kept]
    return json.dumps(whole | {"model": whole["model"] | {"vocab": kept, "merges": merges}})


@functools.cache
def chat(name=SMOLLM, template_name=None, **options):
    from turnpack import ChatFormat

    return ChatFormat(tokenizer(name), template=template_name and template(template_name), **options)


_LOADED = {}


def loading_once(from_pretrained):
    """`ChatFormat.from_pretrained` for tests that name one Hub model many times. Folders and files are read anew."""

    @functools.wraps(from_pretrained)
    def load(name, **options):
        if name not in (SMOLLM, SMOLVLM) or options.get("template"):
            return from_pretrained(name, **options)
        if (key := repr((name, options))) not in _LOADED:
            _LOADED[key] = from_pretrained(name, **options)
        return _LOADED[key]

    return load
