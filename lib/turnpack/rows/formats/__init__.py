"""Recognises a row's format by its columns. `registry.py` has the table of formats, and each family has a file.

In: the cells of a row, by the names of their columns.
Out: the row's messages as it spells them, or its text or ids if it uses no template. Unused columns stay in the cells.
May import: `rows.messages`, `rows.media` for the names of its columns, and the helpers of `rows`.

`preferences.py` comes before the table: it makes a row of an ordinary format from each side of a pair.
"""
