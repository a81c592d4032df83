"""What a command runs on: its options, its engines with their processes, and its prepared cases."""
