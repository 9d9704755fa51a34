"""Finds which characters of a rendering the model would have sampled.

In: messages, their variables and a compiled template. Out: the text, with a `Turn` for each answer.
`finder.SpanFinder` is the way in. It writes marks around each message's text and renders again (`marks.py`), and
then extends each answer back to its generation prompt and on to its stop token (`rule.py`).

It may import `chat.template`, `chat.spelling`, `chat.values`, `rows` and the top-level errors and notes.
"""
