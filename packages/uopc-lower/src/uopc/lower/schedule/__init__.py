"""Scheduling: choose how a nest's loops are split, ordered and spread, and apply that choice."""
