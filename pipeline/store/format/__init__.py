"""What a dataset's files hold, and where."""
