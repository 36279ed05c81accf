"""What each operation means: its arguments, its attributes and its float64 reference."""
