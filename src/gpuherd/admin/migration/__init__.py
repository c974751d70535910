"""Moving nodes over from another stack, and back."""
