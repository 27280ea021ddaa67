"""How well `recover=True` mends runs that blow up, against reloading and stopping."""
