"""A Batch as each trainer wants it.

A Batch or a Corpus comes in, and one framework's tensors, arguments or data provider go out. `ray.py` instead runs
`prepare` on a cluster. Each module may import turnpack and its own framework, and no other framework.
"""
