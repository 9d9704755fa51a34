"""Tokens to Examples: which tokens are trained, and what becomes of an example that is too long.

In: `Tokenized`, which holds many conversations end to end. Out: `Masked`, which holds their Examples likewise.
`examples.make_examples` is the one way through, for `prepare` and for lazy chains alike.

It may import `chat.values` and the top-level values, errors and notes. It needs no template and no tokenizer.
"""
