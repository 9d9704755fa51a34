"""Blocks of rows in, a Corpus out: `prepare`, its workers, and the work on one shard.

`workers.py` groups blocks into shards and hands them out, `shard_maker.py` runs the stages over each block, and
`reuse.py` reuses and commits the shards.
"""
