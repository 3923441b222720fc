"""Decoders whose linear layers are int4 or FP8."""
