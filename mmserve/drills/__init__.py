"""The drill, which runs each kind of fault under load."""
