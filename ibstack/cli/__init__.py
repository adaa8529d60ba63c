"""The command line. Verbs import what they need when they run, to keep start-up fast."""
