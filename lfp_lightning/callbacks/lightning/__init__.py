"""The Lightning adapter: how a Watch sees a Trainer, and how a Trainer drives it."""
