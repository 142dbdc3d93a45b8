"""The two predictions behind LFPPrediction. Nothing here is public."""
