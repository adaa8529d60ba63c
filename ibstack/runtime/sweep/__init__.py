"""`ibstack.sweep`: one function over many inputs, in batches, with results that can be kept."""
