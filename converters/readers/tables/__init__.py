"""What NumPy files, pickles and HDF5 files share: each is opened as tables of named arrays."""
