"""The C that keeps kernels to IEEE arithmetic, in the CPU runtime and in exported code alike."""

from __future__ import annotations

from pathlib import Path


def ieee_source() -> str:
    """Defines `swap_float_mode`, `IEEE_MODE` and `unsafe_math`, and includes no header."""
    return Path(__file__).with_suffix(".c").read_text(encoding="utf-8")
