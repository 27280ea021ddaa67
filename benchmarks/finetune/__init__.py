"""Fine-tunes of pretrained encoders, some of which keep their quality and some of which lose it."""
