"""Small tools with no knowledge of kernels."""
