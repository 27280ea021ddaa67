"""One check, from batches to sinks, and what is remembered between checks."""
