"""Every use of a private part of Dask. The image's %test checks that they fit its version."""
