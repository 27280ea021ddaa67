"""Run a model and leave no trace."""
