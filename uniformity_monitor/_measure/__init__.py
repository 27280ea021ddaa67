"""From rows of embeddings to a Report."""
