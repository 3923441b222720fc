"""`mmserve check`, and transformers as the judge of what a checkpoint should answer."""
