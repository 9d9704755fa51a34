"""Finds the media that a row refers to, and decides which files and URLs may be read.

In: a row's messages, and its columns of media.
Out: the messages, in which each part that is not text holds a checked path or the file's bytes.
May import: `keys` and `weights` of `rows.messages`, and the helpers of `rows`.
"""
