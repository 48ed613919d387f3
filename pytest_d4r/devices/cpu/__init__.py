"""The reference device: PTX on NumPy, with many threads in lockstep."""
