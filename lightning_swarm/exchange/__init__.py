"""Moving tensors between members: all-reduce and compression."""
