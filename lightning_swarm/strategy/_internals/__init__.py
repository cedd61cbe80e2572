"""Every patch of Lightning and every use of its private names. tests/integration/strategy pins down their effects."""
