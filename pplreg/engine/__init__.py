"""The only code that touches llama.cpp, which always runs in a child process."""
