"""One file for each check. A check asks for runs and returns findings; it gives no verdict."""
