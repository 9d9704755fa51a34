"""What decontamination and deduplication add to `prepare`. Each run is a process of its own."""

import json
import logging
import pickle
import random
import shutil
import sys
import time
from pathlib import Path

import turnpack


def run(plain, tokenizer, folder, sizes):
    from benchmarks import data
    from benchmarks.common import table

    rows = random.Random(0).sample(plain, len(plain))
    items, others = rows[: len(rows) // 7], rows[len(rows) // 7 :]
    evaluation = data.write(items, Path(folder, "evaluation.jsonl"))
    (stored := Path(folder, "chat.pickle")).write_bytes(pickle.dumps(turnpack.ChatFormat.from_pretrained(tokenizer)))
    lines = []
    for size in sizes:
        file = data.write(_soiled(data.varied(others, size), items), Path(folder, "large.jsonl"))
        alone, cleaned = (_measured(file, stored, Path(folder, "corpus"), *more) for more in ([], [evaluation]))
        lines.append([
            f"{size:,}",
            f"{cleaned['contaminated']:,}",
            f"{cleaned['duplicate']:,}",
            f"{alone['prepare']:.1f}",
            f"{cleaned['prepare']:.1f}",
            f"{cleaned['deduplicate']:.2f}",
            f"{(cleaned['prepare'] + cleaned['deduplicate']) / alone['prepare']:.2f}x",
            f"{alone['peak'] >> 20:,}, {cleaned['peak'] >> 20:,}",
        ])  # fmt: skip
    header = ["Rows", "Contaminated", "Duplicates", "`prepare`, s", "With `Decontaminate`, s", "`deduplicate`, s"]
    table(
        f"Cleaning, against {len(items):,} items", [*header, "All against `prepare`", "Peak MiB without, with"], lines
    )


def _soiled(rows, items):
    """One row in 100 is an item of the evaluation set, and one in 10 repeats one of the first 10,000."""
    rng, early = random.Random(0), []
    for number, row in enumerate(rows):
        early += [row] * (number < 10_000)
        yield rng.choice(items) if number % 100 == 0 else rng.choice(early) if number % 10 == 5 else row


def _measured(file, stored, out, *evaluation):
    from benchmarks.scale import measured

    shutil.rmtree(out, ignore_errors=True)
    printed, peak = measured("cleaning", file, stored, out, *evaluation)
    return printed | {"peak": peak}


def _job(file, stored, out, evaluation=None):
    """Processor seconds, and the rows dropped."""
    logging.getLogger("turnpack").setLevel(logging.ERROR)
    prepare, chat = turnpack.prepare, pickle.loads(Path(stored).read_bytes())
    prepare([{"text": "The tokenizer loads with its first row."}], chat)
    start = time.process_time()
    corpus = prepare(
        file, chat, max_len=2048, steps=[turnpack.Decontaminate(evaluation)] if evaluation else [], out=out
    )
    prepared = time.process_time()
    corpus = turnpack.deduplicate(corpus) if evaluation else corpus
    seconds = {"prepare": prepared - start, "deduplicate": time.process_time() - prepared}
    return seconds | {reason: entry.count for reason, entry in corpus.report.dropped.items()}


if __name__ == "__main__":
    print(json.dumps(_job(*sys.argv[1:])))
