"""Examples that TFDS wrote, with their schema and their list of shards."""
