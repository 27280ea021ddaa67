"""Front ends: when to check, which batches there are, and how to log and stop."""
