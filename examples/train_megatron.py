"""Trains a tiny Megatron-Core GPT on SQuAD rows along each of the three packing paths, on a CPU.

    python examples/train_megatron.py [SQUAD_FILE] [--steps 20]

Bridge's own data set-up, forward step and loss do the work. The stand-ins for CUDA and Transformer Engine are
those of the tests, so run it in the environment that `make test` builds. On a GPU, `provider` is all you need.
"""

import argparse
import contextlib
import io
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support import megatron

megatron.enable()

import torch  # noqa: E402
from megatron.bridge.data.collators.sft import text_chat_collate_fn as bridge_collate  # noqa: E402

import turnpack  # noqa: E402
from tests.support import megatron_trainer as trainer  # noqa: E402
from turnpack_adapters.megatron import ChatProvider  # noqa: E402

SEQ_LEN = 512
MICRO_BATCH = {"none": 2, "in_batch": 2, "offline": 1}

KILN = "The Harwick kiln was built in 1871 by Ada Voss. It fired roof tiles until a flood closed it in 1932."
FERRY = "The ferry to Lenn leaves from Cobble Quay at seven. It carries twelve cars and takes forty minutes."
SAMPLE = [
    {"context": context, "question": question, "answers": {"text": [answer]}}
    for context, question, answer in [
        (KILN, "Who built the kiln?", "Ada Voss"),
        (KILN, "When was the kiln built?", "1871"),
        (KILN, "What did the kiln fire?", "roof tiles"),
        (KILN, "What closed it?", "a flood"),
        (FERRY, "Where does the ferry leave from?", "Cobble Quay"),
        (FERRY, "How many cars does it carry?", "twelve"),
        (FERRY, "How long is the crossing?", "forty minutes"),
    ]
]


def provider(corpus, packing):
    size = MICRO_BATCH[packing]
    return ChatProvider(corpus, seq_len=SEQ_LEN, packing=packing, micro_batch_size=size, pad_to_max_length=False)


def bridge_batches(data, corpus, chat, packing, steps):
    """The same rows in the same order, but tokenized, masked and collated by Bridge."""
    rows = turnpack.source(data, maker="squad")
    size = MICRO_BATCH[packing]
    order = turnpack.batches(corpus, seq_len=SEQ_LEN, global_batch_size=size, packing=packing, steps=steps)
    for step in range(steps):
        chosen = [{"messages": rows[origin.row]["messages"]} for row in order.origins(step) for origin in row]
        yield bridge_collate(chosen, chat.tokenizer, max_length=SEQ_LEN, enable_in_batch_packing=packing != "none")


def train(cfg, iterator, vocab_size):
    model = trainer.tiny_gpt(vocab_size, SEQ_LEN)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(cfg.train.train_iters):
        losses.append(trainer.backward(model, cfg, iterator))
        optimizer.step()
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", default=SAMPLE, help="a file in SQuAD's shape")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--compare", action="store_true", help="also train on Bridge's own collate function")
    args = parser.parse_args()

    chat = turnpack.ChatFormat.from_pretrained(args.model)
    corpus = turnpack.prepare(args.data, chat, maker="squad", max_len=SEQ_LEN)
    curves = {}
    with trainer.world() as groups:
        for packing, size in MICRO_BATCH.items():
            dataset = provider(corpus, packing)
            cfg = trainer.configuration(dataset, steps=args.steps, global_batch_size=size, micro_batch_size=size)
            with contextlib.redirect_stdout(io.StringIO()):  # Bridge announces the sizes of the splits
                iterator, _, _ = trainer.data_iterators(cfg, groups)
            curves[packing] = train(cfg, iterator, len(chat.tokenizer))
            if args.compare:
                theirs = bridge_batches(args.data, corpus, chat, packing, args.steps)
                curves[f"{packing}/Bridge"] = train(cfg, theirs, len(chat.tokenizer))

    print("step", *(f"{name:>16}" for name in curves))
    for step, losses in enumerate(zip(*curves.values(), strict=True), 1):
        print(f"{step:4}", *(f"{loss:16.4f}" for loss in losses))


if __name__ == "__main__":
    main()
