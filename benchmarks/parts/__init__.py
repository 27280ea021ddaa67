"""False alerts of partial collapse, on healthy runs of each kind that the others have."""
