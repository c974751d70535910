"""Reports the pods that run without their limit."""
