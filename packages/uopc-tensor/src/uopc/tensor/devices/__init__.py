"""Where a plan runs: the installed devices, and other machines' CPUs by name."""
