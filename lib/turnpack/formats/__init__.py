"""Turns each row into a Conversation, and accounts for every field of it. Start with `normalize.py`.

In: a row as it was written.
Out: a Conversation, which is a dict in OpenAI's shape, and notes on what it leaves out.

`makers.py` applies the user's `columns=` and `maker=`. `normalizer.py` then reads a row: `table.py` finds its format
among those of `ordinary.py` and its neighbours, `messages/` rewrites roles, parts and calls, and `columns.py` applies
what stands beside the messages. `survey.py` counts and refuses what is left over.
"""
