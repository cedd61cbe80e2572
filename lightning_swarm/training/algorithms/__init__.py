"""One class for each way of turning local gradients into shared weights."""
