"""Find where and why a layer was damaged. `causes.py` reasons, and the other files measure."""
