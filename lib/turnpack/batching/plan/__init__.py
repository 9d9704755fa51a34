"""Lengths in, the indices of the examples at each place of a run out. No token is read here.

It imports the shared values and errors, and batching's `Schedule` and `ExampleTable`.
"""
