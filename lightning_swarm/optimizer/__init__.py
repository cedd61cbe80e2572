"""The collaborative optimizer: accumulation, parameter layout, scheduler rebinding and state. Knows only torch."""
