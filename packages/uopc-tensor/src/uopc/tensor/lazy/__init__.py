"""What a tensor is made of: values, the operations between them, and a handle on the latest."""
