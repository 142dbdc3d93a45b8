"""Checks for the authors of plugins."""

from lfp_lightning.testing.checks import check_plugin

__all__ = ["check_plugin"]
