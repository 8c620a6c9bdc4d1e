"""The clients behind a URL. Each call is one attempt: `Remote` does the retrying."""
