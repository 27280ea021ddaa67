"""Where batches come from, and their views and labels."""
