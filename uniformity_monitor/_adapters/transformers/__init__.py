"""The adapter for Hugging Face's Trainer and for its sentence-transformers subclass."""
