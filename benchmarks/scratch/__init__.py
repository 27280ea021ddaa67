"""Small self-supervised runs from scratch, some healthy and some with a fault."""
