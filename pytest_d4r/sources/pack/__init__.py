"""A capture as one file. docs/packs.md describes the format."""
