"""Planning the move from another stack, and the way back."""
