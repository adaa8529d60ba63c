"""The settings: their keys, types, defaults and rules."""
