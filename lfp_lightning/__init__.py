"""Diagnostics that show what a network learns, in which order, and why it generalises.

Nothing is imported here, so that ``lfp --help`` does not wait for torch. Import from the subpackages.
"""

__version__ = "0.1.0"
