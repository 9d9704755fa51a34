"""Time and memory as the data grows, and with a second worker. Each run is a process of its own."""

import json
import pickle
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

import turnpack


def run(files, folder, sizes):
    from benchmarks.common import table, write_jsonl
    from tests.support import models

    chats = [messages for _, own in files.values() for messages in own]
    (stored := Path(folder, "chat.pickle")).write_bytes(pickle.dumps(models.chat()))
    rows = []
    for size in sizes:
        data, seconds = write_jsonl(_varied(chats, size), Path(folder, "large.jsonl")), {}
        for workers in 1, 2:
            shutil.rmtree(out := Path(folder, "corpus"), ignore_errors=True)
            made, memory = measured("scale", "prepare", data, stored, out, workers)
            seconds[workers] = made["seconds"]
            served, _ = measured("scale", "serve", out)
            rows.append([
                f"{size:,}",
                f"{made['tokens'] / 1e6:,.0f}",
                workers,
                f"{made['seconds']:.1f}",
                f"{seconds[1] / made['seconds']:.2f}x",
                f"{memory >> 20:,}",
                f"{sum(path.stat().st_size for path in out.iterdir()) >> 20:,}",
                f"{served['seconds']:.2f}",
            ])  # fmt: skip
    header = ["Conversations", "M tokens", "Workers", "Seconds", "Speed-up", "Peak MiB a process", "MiB on disk"]
    table("A corpus on disk", [*header, "Seconds to open, plan and serve step 10⁹"], rows)


def _varied(chats, count):
    """Real conversations drawn at random, each with a number in its first message so that no two are equal."""
    rng = random.Random(0)
    for number in range(count):
        first, *rest = rng.choice(chats)
        yield [first | {"content": f"{number}. {first['content']}"}, *rest]


def measured(module, *arguments):
    """What a job of this benchmark printed, and the most anonymous memory that any one of its processes held."""
    job = psutil.Popen([sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)], stdout=subprocess.PIPE)
    peak = 0
    while job.poll() is None:
        try:
            usages = [process.memory_info() for process in (job, *job.children(recursive=True))]
            peak = max(peak, *(usage.rss - usage.shared for usage in usages))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    return json.load(job.stdout), peak


def _prepare(data, stored, out, workers):
    prepare, start = turnpack.prepare, time.perf_counter()
    corpus = prepare(data, pickle.loads(Path(stored).read_bytes()), max_len=2048, out=out, workers=int(workers))
    return {"seconds": time.perf_counter() - start, "tokens": corpus.report.tokens}


def _serve(out):
    batches, corpus, start = turnpack.batches, turnpack.Corpus, time.perf_counter()
    batches(corpus.open(out), seq_len=2048, global_batch_size=32, epochs=None)[10**9]
    return {"seconds": time.perf_counter() - start}


if __name__ == "__main__":
    print(json.dumps({"prepare": _prepare, "serve": _serve}[sys.argv[1]](*sys.argv[2:])))
