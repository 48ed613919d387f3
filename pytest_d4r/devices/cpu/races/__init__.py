"""The race check: finds what leaves a launch's result undefined. `check.py` is its way in."""
