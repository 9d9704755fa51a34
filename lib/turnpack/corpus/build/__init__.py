"""Blocks of rows in, a Corpus out: `prepare`, its workers, and the work on one shard.

`prepare.py` takes the options, `workers.py` groups blocks into shards, `cluster.py` lets other machines read them,
`shard_maker.py` takes each block through the steps of `rows` and `chat`, and `folder.py` reuses and commits the shards.
It may import `rows`, `chat`, the process pool of `batching`, and the rest of `corpus`, which never imports it.
"""
