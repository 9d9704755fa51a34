"""Applies the user's `columns=` and `maker=`, and holds the built-in makers.

In: a row as it was written.
Out: a row in one of the known formats, or `None` if the maker drops it.
May import: `rows.formats` and the helpers of `rows`.
"""
