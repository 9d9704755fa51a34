# A run's data. Each section holds the arguments of the function that it is named for, and paths start here.
chat: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
out: prepared
prepare: {max_len: 256}               # for every source; a source's own keys win
sources:
  chat: {data: chats.jsonl}
  maths: {data: maths.jsonl}
deduplicate: true
decontaminate: {data: quiz.jsonl}
split: {validation: 0.1}              # of each source, before mixing
mix: {weights: {chat: 3, maths: 1}, by: tokens}
batches: {seq_len: 256, global_batch_size: 4, seed: 3}
