"""What holds within a block: the settings, and the modes of training and of gradients."""
