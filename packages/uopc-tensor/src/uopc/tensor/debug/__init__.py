"""Seeing inside: Python lines, the NaN check, profiles and the page that `explain` writes."""
