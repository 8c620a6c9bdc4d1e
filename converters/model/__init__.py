"""What every layer speaks of: episodes, options and input files."""
