"""Examples to Batches."""
