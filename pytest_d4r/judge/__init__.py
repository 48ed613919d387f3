"""Measures outputs, and says what passes: for one launch, and for a run."""
