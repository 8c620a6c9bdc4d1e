"""From the paths that the user gave to datasets and splits, by asking the readers."""
