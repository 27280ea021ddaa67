"""Where and why a layer was damaged. `causes.py` has the reasoning, and the rest measures."""
