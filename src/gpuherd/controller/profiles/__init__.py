"""Rolling PerformanceProfiles out."""
