"""From untrusted input to a validated request."""
