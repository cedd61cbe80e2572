"""The ranks of one peer, which hold one copy of the model."""
