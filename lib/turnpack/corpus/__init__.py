"""Many Examples: preparing, storing, choosing and accounting for them."""
