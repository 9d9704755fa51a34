"""Examples that start alike share those slots, so that a row holds trees instead of sequences.

Only an example's context is shared, which is its leading slots without loss. So every trained slot has one owner.

| Where          | What comes in, and what goes out                                         |
|----------------|--------------------------------------------------------------------------|
| `contexts.py`  | The examples of one row, to their order and how many slots each shares.  |
| `sorting.py`   | More contexts than fit in memory, to an order with alike ones together.  |
| `bundles.py`   | The plan's units, to larger units whose examples share a prefix.         |
| `layout.py`    | Rows of examples, to a Batch with `example_ids` and `subtree_end`.       |
| `trees.py`     | Such a Batch, to each example's slots and the keys that each slot sees.  |

It may import the shared values and errors, and the rest of batching except `dataset.py` and `loader.py`.
"""
