"""From a failure to its cause: a commit, a patch, a switch, a launch or an instruction."""
