"""Values and rules for both sides: the login node and the image. Standard library only."""
