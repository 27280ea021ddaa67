"""The code that is particular to each training framework."""
