"""Per-dimension statistics of fields, for normalization."""
