"""The events of one fit or evaluation, and the steps of a check."""
