"""Plans a read, fetches its bytes and decodes them."""
