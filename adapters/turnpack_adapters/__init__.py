"""A Batch as each trainer wants it. Each module imports its own framework and no other."""
