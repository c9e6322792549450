"""For CPUs: schedules, vectors and C. `choose` picks a schedule among those that others offer."""
