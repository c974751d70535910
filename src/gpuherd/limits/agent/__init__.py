"""Probes for the drivers' memory limits, sets them as containers start, and runs MPS."""
