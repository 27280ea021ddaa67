"""A Plan says how to run the model. This package runs it, and collects the embeddings."""
