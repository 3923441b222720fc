"""Gated DeltaNet: linear attention whose whole past is a state of fixed size.

A decode is one launch. A prefill solves blocks of 64 tokens in parallel and then scans them,
writing snapshots on the way.
"""
