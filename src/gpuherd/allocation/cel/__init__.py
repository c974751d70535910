"""Kubernetes' CEL environment for device selectors. Only a child process imports this."""
