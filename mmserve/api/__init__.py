"""HTTP, and nothing else: each protocol's schema, mapped to drafts and back."""
