"""Video: reading its files, and which frames each family takes from them, at what size."""
