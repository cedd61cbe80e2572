"""What a run shows and says about itself. Nothing here changes training, or waits for a peer or a rank."""
