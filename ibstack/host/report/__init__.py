"""What a run has done and cost, from its directory alone."""
