"""What each instruction does, in a file for each family."""
