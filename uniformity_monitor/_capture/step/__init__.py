"""Watch one real training step, derive routes from it, and hold a route to it."""
