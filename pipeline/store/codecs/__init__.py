"""How values become the payloads of records, and back."""
