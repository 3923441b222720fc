"""A vision-language model server in which no request can hurt another."""

__version__ = "0.1.0"
__all__ = ["__version__"]
