"""Reading and writing capture folders."""
