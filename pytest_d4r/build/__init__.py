"""Compilers, the native texture build, and the cache that both go through."""
