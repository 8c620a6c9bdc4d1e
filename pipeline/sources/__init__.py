"""Episodes by number: a dataset, views of it, and mixtures."""
