"""Gives messages the form that a template expects, such as content as a string or as parts.

In: normalised messages, and a function that renders them. Out: the same messages as this template needs them.
Each choice is made by trying the template on a small conversation, never by recognising it.

It may import `chat.template`, `chat.values`, `rows` and the top-level errors.
"""
