"""The first and the last kernel of a step with drafts."""
