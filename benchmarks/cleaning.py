"""What decontamination and deduplication add to `prepare`. Each run is a process of its own."""

import json
import logging
import pickle
import random
import resource
import shutil
import subprocess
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
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, "-m", "benchmarks.cleaning", file, stored, out, *evaluation]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _job(file, stored, out, evaluation=None):
    """Processor seconds, the rows dropped, and the peak resident size, which includes the pages of mapped shards."""
    logging.getLogger("turnpack").setLevel(logging.ERROR)
    prepare, chat = turnpack.prepare, pickle.loads(Path(stored).read_bytes())
    start = time.process_time()
    corpus = prepare(
        file, chat, max_len=2048, steps=[turnpack.Decontaminate(evaluation)] if evaluation else [], out=out
    )
    prepared = time.process_time()
    corpus = turnpack.deduplicate(corpus) if evaluation else corpus
    seconds = {"prepare": prepared - start, "deduplicate": time.process_time() - prepared}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds | {reason: entry.count for reason, entry in corpus.report.dropped.items()} | {"peak": peak}


if __name__ == "__main__":
    print(json.dumps(_job(*sys.argv[1:])))
