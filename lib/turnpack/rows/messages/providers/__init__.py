"""Reads providers' logs. Each API has a file, with a function for each thing that it spells its own way.

In: a request, a response, a part or a tool in a provider's spelling.
Out: the same in OpenAI's spelling.
May import: `keys` and `tool_calls` of `rows.messages`, and the helpers of `rows`.

| Function | Takes | Gives |
|---|---|---|
| `request` | a row's columns | nothing: it moves its own to `messages`, `system` and `tools` |
| `reply` | a response | its messages, which it takes out of the response |
| `part` | a part of a message | that part as `content` reads it, or `{}` to leave it out |
| `tools` | an item of `tools` | its tools in OpenAI's shape |

Each leaves alone what is not its own, and gives `None` for it. Keys that it does not know stay, and are noted.
"""

from typing import Any

from turnpack.notes import Note
from turnpack.rows.messages.providers import anthropic, bedrock, completions, gemini, responses

REQUESTS = (gemini.request, responses.request)
_REPLIES = (completions.reply, anthropic.reply, gemini.reply, bedrock.reply, responses.reply)
_PARTS = (anthropic.part, bedrock.part, gemini.part)
_TOOLS = (anthropic.tools, bedrock.tools, gemini.tools)


def take_reply(response: dict[Any, Any], notes: list[Note]) -> list[Any] | None:
    return next((turns for read in _REPLIES if (turns := read(response, notes)) is not None), None)


def respelled_part(fields: dict[Any, Any], notes: list[Note]) -> dict[Any, Any]:
    return next((part for read in _PARTS if (part := read(fields, notes)) is not None), fields)


def respelled_tools(tool: dict[str, Any], notes: list[Note]) -> list[dict[str, Any]]:
    return next((tools for read in _TOOLS if (tools := read(tool, notes)) is not None), [tool])
