"""The parts of the Lightning callback. Only these and callback.py know Lightning."""
