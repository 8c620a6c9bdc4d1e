"""Video files and animations."""
