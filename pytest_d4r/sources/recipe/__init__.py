"""Reads recipes and turns them into launches."""
