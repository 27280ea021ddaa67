"""What an average over all rows hides: clumps, groups, classes, and the tokens of a sample."""
