"""Spectra: how well an output matches a target, frequency by frequency."""
