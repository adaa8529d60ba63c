"""What the login node and the image share. Standard library only."""
