"""Gradients: the derivative of each operation, and the walk that chains them."""
