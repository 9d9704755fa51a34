"""A Conversation to an Example."""
