"""What a row gives the template beside its messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from turnpack.chat.format import ChatFormat, internals_of
from turnpack.chat.spans.finder import RESERVED, SpanFinder
from turnpack.chat.values import Variables
from turnpack.errors import DataError
from turnpack.rows.coerce import as_list, is_empty
from turnpack.rows.limits import json_value
from turnpack.values import MediaKind

VARIABLE_COLUMNS = frozenset({"chat_template_kwargs", "documents"})


def template_for(
    chat: ChatFormat, conversation: Mapping[str, Any], media: Sequence[MediaKind] = ()
) -> tuple[SpanFinder, Variables]:
    """The template that transformers would choose for this row, and the row's variables.

    Tables hold an empty list of tools for rows that have none. So it reaches only a model's `tool_use` template,
    which transformers chooses for it: some others would announce tools and then list none.
    """
    tools = conversation.get("tools") or internals_of(chat).tools
    if tools is None and "tools" in conversation and "tool_use" in internals_of(chat).templates:
        tools = []
    finder = internals_of(chat).span_finder(tools, media)
    variables = {} if tools is None else {"tools": tools}
    if len(conversation) == 1 or VARIABLE_COLUMNS.isdisjoint(conversation):
        return finder, variables

    kwargs = conversation.get("chat_template_kwargs") or {}
    if taken := RESERVED.intersection(kwargs):
        raise DataError(f"`chat_template_kwargs` cannot set {sorted(taken)}. Remove that.", reason="wrong type")
    variables |= kwargs
    if not is_empty(conversation.get("documents")) and kwargs.get("documents") is None and "documents" in finder.reads:
        variables["documents"] = _documents(conversation["documents"])
    return finder, variables


def _documents(cell: Any) -> list[dict[str, Any]]:
    error = DataError(
        '`documents` reaches the template, and is no list of objects such as {"title": "Tides", "text": "..."}. Make '
        "it one. If the model should not see it, give columns={'original_documents': 'documents'}.",
        reason="wrong type",
    )
    try:
        documents = as_list(cell, "`documents`")
    except DataError:
        raise error from None
    if not all(isinstance(document, Mapping) for document in documents):
        raise error
    filled = [{key: value for key, value in document.items() if value is not None} for document in documents]
    return json_value(filled, "`documents`")  # Arrow gives each one the keys of all the others, as nulls
