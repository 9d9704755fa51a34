"""Reads the spellings of particular trainers and data sets: Hermes, ms-swift, open-instruct and xLAM.

In: a message, a tool call or a tool's parameters in one of those spellings.
Out: the same in OpenAI's spelling.
May import: `keys` and `weights` of `rows.messages`, and the helpers of `rows`.
"""
