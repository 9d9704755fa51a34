"""What a string that names data stands for. It imports nothing heavy, so that paths can be checked first."""

import glob
import os
import re

KINDS = ("jsonl", "ndjson", "json", "parquet", "pq", "arrow", "feather", "csv", "tsv", "txt", "xlsx")
CODECS = {"gz": "gzip", "bz2": "bz2", "xz": "xz", "zip": None, "zst": "zstd", "zstd": "zstd"}
EXTENSION = re.compile(rf"\.(?:({'|'.join(KINDS)})(?:\.({'|'.join(CODECS)}))?|zip)$", re.IGNORECASE)


def is_url(location: str) -> bool:
    return "://" in location


def is_hub_name(location: str, folder: str | os.PathLike[str] = "") -> bool:
    """Whether this is shaped like the name of a Hub repository, and `folder` holds nothing of that name."""
    shaped = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", location)
    return bool(shaped) and not EXTENSION.search(location) and not os.path.exists(os.path.join(folder, location))


def exists(location: str) -> bool:
    """Whether a local path or glob leads to anything."""
    return os.path.exists(location) or any(glob.iglob(location, recursive=True, include_hidden=True))


def names_data(text: str) -> bool:
    """Whether a string that might also be a sentence is a path, a glob, a URL or a Hub name.

    >>> names_data("evals/test.jsonl"), names_data("Is 1/2 in test.jsonl")
    (True, False)
    """
    is_token = text.isascii() and len(text.split()) == 1
    return os.path.exists(text) or (is_token and bool(EXTENSION.search(text) or re.search(r"[A-Za-z.~:]/", text)))
