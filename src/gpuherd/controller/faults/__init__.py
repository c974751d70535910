"""The controller's part in taking GPUs out of service."""
