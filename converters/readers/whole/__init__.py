"""What the formats share in which a whole directory is one input."""
