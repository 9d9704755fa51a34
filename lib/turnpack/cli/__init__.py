"""The `turnpack` command."""
