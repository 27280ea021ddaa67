"""Types and helpers that every other package may use. Nothing here imports those packages."""
