"""The tensors of a model: finding them, naming them, and keeping them in files."""
