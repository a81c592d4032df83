"""What runs in the child process. It imports nothing heavier than numpy."""
