"""Parses each type of file: JSON, CSV, Excel, and the tables of Arrow and Parquet.

In: one open file or table.
Out: its rows in blocks, read in bounded memory.
May import: the blocks and splits of `rows.readers`, `rows.formats` for known columns, and the helpers of `rows`.
"""
