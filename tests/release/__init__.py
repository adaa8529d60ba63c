"""What the released commit offered and stored, and the means to run it beside today's code."""
