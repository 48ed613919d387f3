"""Reading and editing PTX."""
