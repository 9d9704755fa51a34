"""turnpack beside the other ways to get training batches, all with SmolLM2's tokenizer."""

import tempfile

import datasets
import grain
import numpy as np
import transformers
import trl

import turnpack
from benchmarks import speed
from benchmarks.common import SEQ_LEN, cold_format, spread, table, timed, with_chatml, write_jsonl
from tests.support import megatron, models

_ROWS = 1500  # the slowest peer would take minutes for more


def _trl(path, chats, tokenizer):
    tokenizer.chat_template = models.template("smollm2_training")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1))
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder, packing=True, max_length=SEQ_LEN, assistant_only_loss=True, use_cpu=True, bf16=False, report_to=[]
        )
        rows = datasets.Dataset.from_list([{"messages": messages} for messages in chats])
        seconds, trainer = timed(
            lambda: trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
        )
    return seconds, [token for pack in trainer.train_dataset["input_ids"] for token in pack]


def _bridge(path, chats, tokenizer):
    from megatron.bridge.data.collators.sft import text_chat_collate_fn

    groups = [[{"messages": messages} for messages in chats[at : at + 8]] for at in range(0, len(chats), 8)]
    seconds, batches = timed(lambda: [text_chat_collate_fn(group, tokenizer) for group in groups])
    return seconds, [token for batch in batches for token in batch["input_ids"][batch["attention_mask"] > 0].tolist()]


def _transformers(path, chats, tokenizer):
    seconds, pairs = timed(speed.baseline, path, tokenizer, "smollm2")
    return seconds, [token for ids, _ in pairs for token in ids]


def _grain(path, chats, tokenizer):
    def work():
        pairs = speed.baseline(path, tokenizer, "smollm2")
        return _grain_packs([{"ids": np.array(ids), "mask": np.array(mask)} for ids, mask in pairs])

    seconds, packs = timed(work)
    return seconds, [token for pack in packs for token in pack["ids"][pack["ids_segment_ids"] > 0].tolist()]


def _grain_packs(examples):
    stream = grain.MapDataset.range(len(examples)).map(examples.__getitem__).to_iter_dataset(grain.ReadOptions(0, 0))
    widths = dict.fromkeys(examples[0], SEQ_LEN)
    return list(grain.experimental.BestFitPackIterDataset(stream, length_struct=widths, num_packing_bins=128))


def _turnpack(path, chats, tokenizer):
    seconds, _ = timed(speed.ours, path, chat := cold_format(tokenizer, "smollm2"))
    return seconds, [token for example in turnpack.prepare(path, chat) for token in example.tokens.tolist()]


PEERS = {
    "turnpack": _turnpack,
    "transformers, no packing": _transformers,
    "transformers and Grain's packer": _grain,
    "TRL, bfd packing": _trl,
    "Megatron-Bridge's collate": _bridge,
}


def run(files, repeats, chart):
    megatron.enable()
    label, (_, chats) = next(iter(files.items()))
    lengths = [len(ids) for ids in with_chatml(models.SMOLLM).apply_chat_template(chats[:_ROWS])["input_ids"]]
    chats = [messages for messages, length in zip(chats, lengths, strict=False) if length <= SEQ_LEN]
    speeds = {name: [] for name in PEERS}
    with tempfile.TemporaryDirectory() as folder:
        path = write_jsonl(chats, f"{folder}/chats.jsonl")
        for _ in range(repeats):
            outputs = {name: peer(path, chats, with_chatml(models.SMOLLM)) for name, peer in PEERS.items()}
            for name, (seconds, tokens) in outputs.items():
                assert sorted(tokens) == sorted(outputs["turnpack"][1]), f"{name} gives other tokens"
                speeds[name].append(len(tokens) / seconds / 1e6)
    rows = [
        [name, spread(own, ".2f"), spread(np.divide(speeds["turnpack"], own), unit="x")] for name, own in speeds.items()
    ]
    table(f"Beside other tools, on {label}", ["Tool", "M tokens/s", "turnpack is faster by"], rows)
    if chart:
        _draw({name: np.median(own) for name, own in speeds.items()}, label, chart)


def _draw(speeds, label, path):
    import matplotlib.figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "turnpack"})
    figure = matplotlib.figure.Figure((7.5, 2.2), layout="constrained")
    axes = figure.subplots()
    names = sorted(speeds, key=speeds.get)
    colours = ["#1a7f37" if name == "turnpack" else "#8c959f" for name in names]
    axes.bar_label(axes.barh(names, [speeds[name] for name in names], color=colours), fmt=" %.2f")
    axes.set_xlabel(f"million tokens a second on one core (SmolLM2, {label})")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1)
    figure.savefig(path, metadata={"Date": None})


def packing(files, repeats):
    """Planning alone: speed on ten million lengths, and fill where the peers can follow."""
    drawn = np.random.default_rng(0).lognormal(5.5, 0.8, 10**7).clip(2, SEQ_LEN).astype(np.int32)
    runs = [timed(turnpack.plan_packs, drawn, SEQ_LEN) for _ in range(repeats)]
    rates, fill = [len(drawn) / seconds / 1e6 for seconds, _ in runs], drawn.sum() / len(runs[0][1]) / SEQ_LEN
    table("A plan for 10 million lengths", ["M lengths/s", "Target", "Fill"], [[spread(rates), 5, f"{fill:.2%}"]])

    sets = {label: turnpack.prepare(path, models.chat(), max_len=SEQ_LEN).lengths for label, (path, _) in files.items()}
    rows = []
    for label, lengths in (sets | {"50,000 lognormal lengths": drawn[:50_000]}).items():
        examples = [np.ones(length, np.int32) for length in lengths]
        theirs = trl.pack_dataset(
            datasets.Dataset.from_dict({"input_ids": examples}), SEQ_LEN, "bfd", {"batch_size": None}
        )
        counts = (
            len(turnpack.plan_packs(lengths, SEQ_LEN)),
            len(theirs),
            len(_grain_packs([{"ids": e} for e in examples])),
        )
        rows.append([label, *(f"{lengths.sum() / count / SEQ_LEN:.2%}" for count in counts)])
    table(
        "Fill of packs of 2,048", ["Lengths", "turnpack", "TRL's bfd, in one batch", "Grain's best fit, 128 bins"], rows
    )
