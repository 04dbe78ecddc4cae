"""Tensors and the graph out of a live PyTorch model, without the model noticing."""
