"""CSV, TSV and space-separated tables.

`dialect` guesses the separator and splits the rows with the csv module, `layout` finds the header,
and `body` parses the rows. Each guess leaves a note, and an ambiguous table is an error.
"""
