"""What is in force: the settings, the modes of training and of gradients, and the hooks."""
