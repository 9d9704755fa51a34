"""Turns text into token ids, and spans of characters into spans of tokens.

A `TextBatch` comes in, and a `TokenBatch` goes out. `Encoder` is the one way in. The ids are by definition those of
the `tokenizers` library (`reference.py`). A faster backend does the texts for which it is known to give the same ids,
and is compared with the reference when it loads and on a sample of the data. There are three, in `backends.py`.

`mask.py` and `truncate.py` have the stages `Mask` and `Truncate`. This package knows nothing of chats or templates.
"""
