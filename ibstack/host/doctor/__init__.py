"""`ibstack doctor`: checks of one node, and a short run that proves a site."""
