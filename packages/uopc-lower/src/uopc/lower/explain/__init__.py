"""What lowering did and why, for people: an account of its decisions, and loops in outline."""
