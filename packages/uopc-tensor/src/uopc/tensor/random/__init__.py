"""Random numbers: a counter gives each draw its key, and a kernel turns that into elements."""
