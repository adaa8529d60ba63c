"""Benchmarks, run by scripts/bench. Each compares ibstack with a peer in the same run, or counts faults."""
