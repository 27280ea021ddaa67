"""Small tools around PyTorch: hooks, nested containers, sharding and sparse tensors."""
