"""Building, storing and checking images."""
