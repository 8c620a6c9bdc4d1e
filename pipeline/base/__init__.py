"""What every layer needs: types, errors, argument checks, limits, JSON, hashing, buffers and cores."""
