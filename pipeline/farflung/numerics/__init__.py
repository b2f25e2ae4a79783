"""Codecs, merges and the outer optimizer: tensors in, tensors out."""
