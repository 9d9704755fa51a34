"""Finds the user's data and reads it in numbered blocks of rows. Start with `open_rows.py`.

In: a path, a glob, a Hub name, a data set, a DataFrame or a list of rows.
Out: a `Reader`, whose blocks give each row as it was written, with its file and line.

`names`, `find_files` and `hub` choose the files, and `files` hands each to the reader of its type: `json_files`,
`text_tables`, `excel` or `arrow_tables`. `group_by` brings the rows of a key together, and `merged_rows` makes one row
of them. `source` gives the rows to Grain.
"""
