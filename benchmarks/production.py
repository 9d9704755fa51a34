"""Rows to packed batches on production vocabularies, against batched `apply_chat_template` with no mask."""

import collections
import datetime
import json
import statistics
from pathlib import Path

import numpy as np
import transformers

import turnpack
from benchmarks import data
from benchmarks.common import cold_format, serve, spread, table, timed
from benchmarks.stages import STAGES, seconds_by_stage
from tests.support import models

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
_AT_ONCE = 256
_LONGEST = 4096  # no chat is cut, so both sides give the same tokens


def load(name, rows=()):
    """The tokenizer and a name for it. It gets Qwen3's template if its own cannot write these rows' calls."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if any(map(data.has_calls, rows)) and "tool_calls" not in str(tokenizer.chat_template):
        tokenizer.chat_template = models.template("qwen3")
        return tokenizer, f"{Path(name).name}, Qwen3's template"
    return tokenizer, Path(name).name


def new_format(tokenizer):
    return cold_format(tokenizer, date=datetime.date.today())


def baseline(path, tokenizer, keys=("input_ids",), **options):
    """The quickest use of `apply_chat_template`: many chats a call, which must then have the same tools."""
    with open(path, "rb") as file:
        rows = list(map(json.loads, file))
    groups, done = collections.defaultdict(list), {}
    for number, row in enumerate(rows):
        groups[repr(row.get("tools"))].append(number)
    for numbers in groups.values():
        for at in range(0, len(numbers), _AT_ONCE):
            some = numbers[at : at + _AT_ONCE]
            chats, tools = [rows[number]["messages"] for number in some], rows[some[0]].get("tools")
            encoded = tokenizer.apply_chat_template(chats, tools, **options)
            done.update(zip(some, zip(*(encoded[key] for key in keys), strict=True), strict=True))
    return [done[number] for number in range(len(rows))]


def prepared(path, chat, history="as_rendered", **options):
    return turnpack.prepare(path, chat, history=history, **options)


def ours(path, chat, **options):
    corpus = prepared(path, chat, **options)
    return serve(corpus, max(_LONGEST, int(corpus.lengths.max())))


def run(names, kinds, folder, repeats):
    speeds, profiles = [], []
    for name in names:
        for kind, rows in kinds.items():
            path, (tokenizer, label) = data.write(rows, Path(folder, f"{kind}.jsonl")), load(name, rows)
            runs = []
            for _ in range(repeats):
                theirs, wanted = timed(baseline, path, tokenizer)
                wanted = [np.array(ids, np.int32) for (ids,) in wanted]
                seconds, tokens = timed(ours, path, new_format(tokenizer))
                runs.append((tokens / theirs, tokens / seconds))
            spent = seconds_by_stage(ours, path, chat := new_format(tokenizer))
            for example, ids in zip(prepared(path, chat), wanted, strict=True):
                assert np.array_equal(example.tokens, ids), f"the ids differ on {example.origin}"
            base, speed = np.array(runs).T / 1e6
            speeds.append([label, kind, spread(base, ".2f"), spread(speed, ".2f"), spread(speed / base, unit="x")])
            scale = 1e3 / statistics.median(speed) / sum(spent.values())
            profiles.append([label, kind, *(f"{spent[stage] * scale:.0f}" for stage in STAGES)])
    header = ["Vocabulary", "Chats", "Baseline, M tokens/s", "turnpack, M tokens/s", "Ratio"]
    table("Production vocabularies", header, speeds)
    table("Nanoseconds a token in each stage", [*header[:2], *STAGES], profiles)
