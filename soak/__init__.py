"""The soak: seeded faults on real kubelets, with a checker that watches. See docs/soak.md."""
