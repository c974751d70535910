"""NVIDIA's simulated driver, NVML and container toolkit."""
