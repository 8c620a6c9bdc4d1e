"""Files of named arrays with time first."""
