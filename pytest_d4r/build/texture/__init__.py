"""Native texture builds: a kernel with its stores turned into calls of a HIP helper."""
