"""What every layer borrows: errors, files, batches, randomness, and a model that is left as it was."""
