"""PerformanceProfiles: what they mean, how they roll out, and which CPUs a container gets."""
