"""The sets of samples that a check embeds: held-out, validation and training batches."""
