"""From options to results: the cases, the sides that run them, and the evidence."""
