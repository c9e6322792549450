"""From lazy values to a run: find or compile the plan, and give it its buffers."""
