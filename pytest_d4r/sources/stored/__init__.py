"""`d4r compare`: holds outputs that are already stored against each other. Nothing is replayed."""
