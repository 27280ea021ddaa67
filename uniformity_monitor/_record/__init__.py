"""What a monitor remembers of a run, and the formats that it is stored in."""
