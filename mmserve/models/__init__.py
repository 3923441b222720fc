"""Checkpoints and the text decoder."""
