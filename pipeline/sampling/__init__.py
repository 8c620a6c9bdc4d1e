"""Sample number to (source, episode, start). Integers only, no I/O. The results are frozen across releases."""
