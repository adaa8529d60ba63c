"""`doctor` and `verify` inside the image, and the image's own tests."""
