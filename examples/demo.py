"""The main job from end to end: chat rows in, seeded packed batches out."""

import argparse
import os
import sys
from pathlib import Path

import turnpack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default=os.path.relpath(Path(__file__).with_name("chats.jsonl")))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq-len", type=int, default=1024)
    args = parser.parse_args()

    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that torch is not installed
    chat = turnpack.ChatFormat.from_pretrained(args.model)
    corpus = turnpack.prepare(args.data, chat, max_len=args.seq_len)
    print(corpus.report)

    example = corpus[0]
    print(f"\nOf {example.origin}, the loss falls on:")
    print(f"  {chat.tokenizer.decode(example.tokens[example.weights > 0])!r:.300}")

    batches = turnpack.batches(corpus, seq_len=args.seq_len, global_batch_size=2, seed=0)
    print(f"\nSteps in an epoch: {batches.steps_per_epoch}")
    for step, batch in enumerate(batches[:3]):
        segments = batch["segment_ids"]
        print(
            f"  step {step}: shape {segments.shape}, {segments.max(1).sum()} examples, "
            f"{(segments > 0).mean():.0%} full, {batches.total_weight(step):.0f} trained tokens"
        )


if __name__ == "__main__":
    try:
        main()
    except (turnpack.DataError, turnpack.TemplateError) as error:
        sys.exit(f"Error: {error}")
