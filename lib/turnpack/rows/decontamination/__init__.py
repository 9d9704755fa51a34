"""Finds the conversations that quote an evaluation set.

In come the evaluation set's rows, and conversations. Out goes, for each conversation, what it shares with which row.
`texts` chooses what is compared, `words` cuts it into words, `phrases` searches, and `step` is the public face. It
may import the rest of `rows`.
"""
