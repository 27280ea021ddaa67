"""Record a training step, choose the tensor to measure, and prove a route to it."""
