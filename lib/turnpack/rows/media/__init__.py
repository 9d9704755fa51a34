"""Images, audio and video: from what a row says of them to a checked source, and from that to numbers.

A row's parts and columns come in. Each part goes out with its source, which is a path that may be read or a file's
bytes. `image`, `audio` and `video` decode a source when `chat/media` asks. It may import the rest of `rows`.
"""
