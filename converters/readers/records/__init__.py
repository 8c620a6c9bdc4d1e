"""TFRecord and ArrayRecord files, and the layouts in which their records hold episodes."""
