"""OpenAssistant's trees, in which each message holds its `replies`."""

from collections.abc import Iterator, Mapping
from typing import Any

from turnpack.errors import DataError
from turnpack.notes import Note
from turnpack.rows.coerce import as_fields, as_list, is_empty, unquoted, word
from turnpack.rows.limits import MAX_MESSAGES, MAX_VALUES
from turnpack.rows.messages.keys import unused_key
from turnpack.rows.messages.weights import WEIGHTS, as_number

_ROLES = ("prompter", "assistant", "user")
_IDS = ("message_id", "parent_id", "user_id", "message_tree_id")
_ABOUT = (
    *("created_date", "lang", "review_count", "review_result", "deleted", "rank", "synthetic", "model_name"),
    *("detoxify", "emojis", "labels", "events", "tree_state"),
)


def is_tree(cells: Mapping[str, Any]) -> bool:
    """Also true of one message of a tree, as the flat table has in each row."""
    root = nested if isinstance(nested := unquoted(cells.get("prompt")), Mapping) else cells
    role = word(root.get("role"))
    return "text" in root and (role == "prompter" or (role in _ROLES and ("replies" in root or "parent_id" in root)))


def take_path(cells: dict[str, Any], notes: list[Note]) -> list[Any]:
    """The messages of a tree that does not branch."""
    paths = take_paths(cells, notes)
    path = next(paths)
    if next(paths, None) is not None:
        raise DataError(
            "The row is a tree whose `replies` branch, so it holds several conversations. Use prepare(), which "
            "trains them all, or keep one reply at each branch with a maker=, as docs/logs.md shows.",
            reason="tree that branches",
        )
    return path


def take_paths(cells: dict[str, Any], notes: list[Note]) -> Iterator[list[Any]]:
    """The messages from the root to each last answer. An answer that paths share is trained in the first alone."""
    root = _take_root(cells)
    path: list[dict[Any, Any]] = []
    stack, visited, written = [(root, 0)], 0, 0
    trained, is_new, is_first = 0, False, True  # `trained` messages at the start of `path` were in an earlier one
    while stack:
        node, depth = stack.pop()
        message, replies = _message(node, notes)
        path[depth:], trained = [message], min(trained, depth)
        is_new = is_new or word(message.get("role")) == "assistant"
        visited += 1 + len(replies)
        stack += [(reply, depth + 1) for reply in reversed(replies)]
        if not replies and (is_new or (is_first and not stack)):
            yield [_untrained(message) for message in path[:trained]] + path[trained:]
            trained, is_new, is_first, written = len(path), False, False, written + len(path)
        if visited > 2 * MAX_MESSAGES or written > MAX_VALUES:
            raise DataError(
                f"The tree has over {MAX_MESSAGES:,} messages, or paths too long. Split it.", reason="too large"
            )


def _take_root(cells: dict[str, Any]) -> Mapping[Any, Any]:
    is_nested = isinstance(unquoted(cells.get("prompt")), Mapping)
    root = unquoted(cells.pop("prompt")) if is_nested else cells
    if not is_nested and ("replies" not in root or not is_empty(root.get("parent_id"))):
        raise DataError(
            "The row is one message of a conversation, with a `role`, and is no text to train on. Use the file of "
            "trees, or put each message in the `replies` of its `parent_id`, as docs/logs.md shows.",
            reason="single message",
        )
    if _is_removed(root):
        text = "The tree's prompt is `deleted` or failed its review. Leave such rows out with on_error='skip'."
        raise DataError(text, reason="deleted prompt")
    return root if is_nested else {name: cells.pop(name) for name in ("role", "text", "replies")}


def _message(node: Any, notes: list[Note]) -> tuple[dict[Any, Any], list[Any]]:
    """A node as a message, and its replies but those that were deleted or failed their review."""
    fields = as_fields(node, "A message of the tree")
    given = unquoted(fields.pop("replies", None))
    replies = [] if is_empty(given) else as_list(given, "`replies`")
    notes += (unused_key("message", key) for key in _ABOUT if key in fields and key not in ("deleted", "review_result"))
    if len(kept := [reply for reply in replies if not _is_removed(reply)]) < len(replies):
        warning = "A reply that is `deleted` or has a false `review_result` is left out, with all that follows it."
        notes.append(Note("deleted reply", warning))
    return {key: value for key, value in fields.items() if key not in _IDS and key not in _ABOUT}, kept


def _is_removed(reply: object) -> bool:
    fields = as_fields(reply, "A reply")
    return as_number(fields.get("deleted")) == 1 or as_number(fields.get("review_result")) == 0


def _untrained(message: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in message.items() if key not in WEIGHTS} | {"weight": 0.0}
