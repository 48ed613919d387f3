"""From settings to results: cases, devices, replays and checks. Knows nothing of pytest."""
