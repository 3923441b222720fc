"""Keeps requests alive while workers come and go."""
