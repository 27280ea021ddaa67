"""A route on a batch, to rows."""
