"""Where launches come from: captures, packs, recipes, calls and stored outputs."""
