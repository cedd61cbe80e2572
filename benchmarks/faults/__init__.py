"""Real peers under faults: the benchmarks, and what they share with the soak."""
