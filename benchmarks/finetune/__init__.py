"""How well the rules tell good fine-tunes of pretrained encoders from ruinous ones."""
