"""The dataset format, read and written. Nothing here imports Grain or JAX."""
