"""Speed and memory on one GPU. It downloads nothing, and needs no root."""
