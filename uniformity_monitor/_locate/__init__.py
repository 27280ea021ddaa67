"""Find the embedding in a traced training step, and make a Plan that reproduces it."""
