"""The Python API. What is public is named in `mmserve.__all__`, and imported from there."""
