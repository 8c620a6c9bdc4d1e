"""Pickles of plain steps, alone or inside `.npy` files."""
