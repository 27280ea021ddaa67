"""The front end for Hugging Face's Trainer, and for sentence-transformers' on top of it."""
