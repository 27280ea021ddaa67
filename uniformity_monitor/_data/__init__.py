"""Read loaders without disturbing training, and find the views and labels in a batch."""
