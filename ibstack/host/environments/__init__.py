"""A user's own conda or virtual environment: where it is, what it holds, and whether it runs in an image."""
