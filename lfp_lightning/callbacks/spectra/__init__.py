"""The parts of FrequencySpectrum: its probe, the bands of each term, and the peaks of the main one."""
