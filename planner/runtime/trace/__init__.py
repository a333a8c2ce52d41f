"""From a PyTorch module to its layer graph."""
