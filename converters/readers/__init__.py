"""One module per kind of input. Each yields episodes; everything after that is shared."""
