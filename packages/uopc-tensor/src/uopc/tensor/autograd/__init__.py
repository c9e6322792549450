"""Gradients of lazy values, on one device or across several."""
