"""Image decoding, and each model family's layout, tower and projector. Internal to mmserve."""
