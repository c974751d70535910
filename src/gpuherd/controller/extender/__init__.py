"""The scheduler extender: GPUs for the pods of fractional pools."""
