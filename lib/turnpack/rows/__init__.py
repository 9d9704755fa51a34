"""Reads the user's data, and turns each row into a Conversation.

In: a path, a Hub name, a data set or a list of rows.
Out: Conversations, which are dicts in OpenAI's shape, and notes on what they leave out.
May import: the modules at the top of `turnpack`, such as `values` and `errors`, and no other package.

A row passes through `readers`, `makers`, `formats`, `messages`, `columns` and `media`, in that order. `source.py`
runs the first two and `normalize.py` the rest. `coerce.py`, `limits.py` and `deep_copy.py` are helpers for all.
`pairs.py` finds the common prompt of a preference pair, and `decontamination` is a step that users may add.
"""
