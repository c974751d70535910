"""Who uses each GPU, how much, and who takes more than their share."""
