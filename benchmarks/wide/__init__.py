"""How well the rules see a fall from a high rank, on really trained self-supervised runs."""
