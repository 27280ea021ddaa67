"""Everything to try in a first hour on a GPU, in a few minutes and with no download."""
