"""Holds all device-dependent decisions: batch and stack sizes, memory, precision, transfers and tuned kernels."""
