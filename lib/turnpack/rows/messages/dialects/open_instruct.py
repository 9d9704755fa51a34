"""open-instruct's `function_calls`: an answer's calls as lines such as `tide(port="Cork")`, with values in JSON.

They are read where they are all that an answer says. Beside a `content` they stay a key of the message, since some of
OLMo's templates write calls from that key alone.
"""

import re
from typing import Any

from turnpack.errors import DataError
from turnpack.rows.coerce import word
from turnpack.rows.limits import DECODER, brief, check_json_size

_NAME = re.compile(r"\s*+([\w.-]++)\(")
_KEY = re.compile(r"\s*+,?\s*+([\w.-]++)\s*+=\s*+")
_END = re.compile(r"\s*+\)")


def calls(given: object) -> Any:
    """The calls that the lines spell. JSON is left as it is, to be read as `tool_calls` are."""
    if not (text := word(given).strip()) or text[0] in "[{":
        return given
    check_json_size(text, "`function_calls`")
    found, at = [], 0
    while name := _NAME.match(text, at):
        arguments, at = {}, name.end()
        while key := _KEY.match(text, at):
            try:
                arguments[key[1]], at = DECODER.raw_decode(text, key.end())
            except (ValueError, RecursionError):
                break
        if not (end := _END.match(text, at)):
            break
        found.append({"name": name[1], "arguments": arguments})
        at = end.end()
    else:
        if at == len(text):
            return found
    raise DataError(
        f"`function_calls` cannot be read from {brief(text[at:])} on. Name each argument and write its value in JSON, "
        "or put the calls in `tool_calls`.",
        reason="bad call",
    )
