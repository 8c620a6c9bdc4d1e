"""The formats. Each yields episodes; everything after that is shared."""
