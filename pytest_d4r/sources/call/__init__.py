"""The arguments of a call from Python, as a launch."""
