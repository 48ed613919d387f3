"""Metrics, envelopes and verdicts. Pure NumPy: nothing here opens a file."""
