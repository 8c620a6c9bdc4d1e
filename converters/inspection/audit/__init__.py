"""`audit`: finds the episodes that should not be trained on."""
