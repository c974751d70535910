"""The program that knows the whole cluster."""
