"""Decides what to queue, from the settings and the facts of site and image. Pure."""
