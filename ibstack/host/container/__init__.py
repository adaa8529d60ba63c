"""The apptainer command: its binds, devices and variables."""
