"""A seeded storm of faults on real kubelets, and a checker that looks on. See docs/soak.md."""
