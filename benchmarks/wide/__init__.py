"""Self-supervised runs that reach a high rank, half of which then get a fault."""
