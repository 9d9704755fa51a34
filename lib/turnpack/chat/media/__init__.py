"""Images, audio and video, through the model's own processor.

In: a rendering with placeholders, and the media parts of its messages. Out: the rendering with the tokens of each in
its place and, when a batch is built, the processor's arrays.

    processor.py                    what is the same for every kind: the calls of the processor
    placeholders.py                 puts what the processor writes into the rendering
    image.py, audio.py, video.py    a `Modality` each: how to measure one, and how to hand it to the processor
    chat_defaults.py                the template and the options that the processor chooses for a chat

It may import `chat.values`, `chat.spans.lexer`, `rows.media` and the top-level values and errors.
"""
