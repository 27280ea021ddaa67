"""From a model and its batches to embeddings, without changing either."""
