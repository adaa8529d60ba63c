"""An object of which each node holds one copy: its bytes, the scheduler's part and the workers' part."""
