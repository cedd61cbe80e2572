"""One peer of each contender. Each module runs as a process of its own."""
