chat: some/model
out: prepared
frozen: true
sources:
  trees:
    data:
      - {question: Name a tree., answer: Birch.}
      - {question: Another., answer: Elm.}
