"""Tells a wrong result from a legal one, and shrinks a kernel while its fault stays."""
