"""What every other part may use. Nothing here imports from them."""
