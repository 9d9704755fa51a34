"""Where the time goes: each stage of the chunked path on its own."""

import collections

import numpy as np

import turnpack
from benchmarks.common import SEQ_LEN, cold_format, table, timed, with_chatml
from benchmarks.speed import CASES, serve
from turnpack.chat.mask import loss_weights
from turnpack.chat.render import render
from turnpack.chat.tokenize import tokenize
from turnpack.rows.readers.open_rows import open_rows


def _seconds(path, chat):
    spent, normalize = collections.Counter(), turnpack.Normalize()
    stages = {
        "Parse": lambda block: [block.row(index) for index in range(len(block))],
        "Normalise": lambda rows: [normalize._apply(row, None).conversation for row in rows],
        "Render, find spans": lambda conversations: [render(chat, conversation) for conversation in conversations],
        "Tokenize": lambda renderings: tokenize(chat, renderings),
        "Mask": lambda tokenized: loss_weights(tokenized, "assistant"),
    }
    for value in open_rows(path).blocks():
        for name, stage in stages.items():
            seconds, value = timed(stage, value)
            spent[name] += seconds
    spent["Plan, collate"], tokens = timed(serve, turnpack.prepare(path, chat, max_len=SEQ_LEN))
    return spent, tokens


def run(files, repeats):
    label, (path, _) = next(iter(files.items()))
    rows = []
    for name, model, template, _ in CASES:
        runs = [_seconds(path, cold_format(with_chatml(model), template)) for _ in range(min(repeats, 3))]
        stages = list(runs[0][0])
        rows.append([name, *(f"{np.median([spent[stage] / n for spent, n in runs]) * 1e9:,.0f}" for stage in stages)])
    table(f"Nanoseconds a token in each stage, on {label}", ["Tokenizer", *stages], rows)
