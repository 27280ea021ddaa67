"""Healthy runs of every kind, on which false alerts of partial collapse are counted."""
