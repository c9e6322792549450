"""For CPUs: schedules, vectors and C. `choose` picks a schedule, and `kernels` lists the passes."""
