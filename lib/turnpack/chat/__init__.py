"""A Conversation to an Example, by way of the model's chat template and its tokenizer.

In: a normalised Conversation and a `ChatFormat`. Out: Examples, one at a time or many in flat arrays.

    format.py      ChatFormat, which `loading.py` and `own_code.py` make of a model's tokenizer
    transforms.py  `encode` and `chain`, which put the stages together
    render.py      Render: Conversations -> Texts   the stage, which uses the next three
    renderings.py  a block's texts and turns, from `template/` and `media/`
    history.py     splits a conversation whose template rewrites earlier turns
    not_shown.py   refuses or notes what a rendering does not show
    tokenize.py    Tokenize: Texts -> Tokenized     ids, and where the answers are among them

`tokens/` goes on with Mask and Truncate, and `blocks.py` has the values that pass between the stages.
"""
