"""Records that are tf.train.Example or SequenceExample."""
