"""A lazy Grain chain with a step of one's own. Nothing is tokenized until its batch is asked for."""

from pathlib import Path

import turnpack
from turnpack import Conversation, Mask, Normalize, Render, Tokenize, Truncate


def with_house_style(conversation: Conversation) -> Conversation:
    """Gives a system prompt to each conversation that has none."""
    messages = conversation["messages"]
    if messages[0]["role"] == "system":
        return conversation
    return {**conversation, "messages": [{"role": "system", "content": "Answer plainly."}, *messages]}


if __name__ == "__main__":
    chat = turnpack.ChatFormat.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    examples = (
        turnpack.source(Path(__file__).with_name("chats.jsonl"))
        .map(Normalize())
        .map(with_house_style)
        .map(Render(chat))
        .map(Tokenize(chat))
        .map(Mask(train_on="last"))
        .map(Truncate(256))
    )
    print(chat.tokenizer.decode(examples[0].tokens))

    batches = turnpack.batches(examples, seq_len=256, global_batch_size=4, packing="in_batch", pad_id=chat.pad_id)
    (origins,) = batches.origins(0)
    print("step 0 has shape", batches[0]["tokens"].shape, "and the ids", [origin.columns["id"] for origin in origins])
