"""Examples in, Batches out: which examples share a row, in what order the rows come, and their arrays.

`plan.py` decides from lengths alone what each sample holds, with the packers of `bin_packing.py`, `balanced.py`,
`bundles.py` and `even.py`. `steps.py` deals the samples to steps and ranks, and `collate.py` lays them out.
`dataset.py`, `pack.py` and `stream.py` serve them through Grain. A Corpus is met only as a `Table`.
"""
