"""How often a diagnosis names the one fault that a run was given."""
