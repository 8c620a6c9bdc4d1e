"""Files on a disk or in an object store. It knows bytes, not episodes."""
