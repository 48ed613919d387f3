"""What runs a launch: a CUDA driver library, or the CPU."""
