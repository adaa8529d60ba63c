"""A node: its fork server, its workers and their supervision."""
