"""Checkpoint files: naming and replacing them, and reading them without running code."""
