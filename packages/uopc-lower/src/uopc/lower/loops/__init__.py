"""From a kernel to loops: rangeify, and a schedule as data. Hand-written programs join here."""
