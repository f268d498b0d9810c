"""Running steps: attempts, retries, threads, and the call of the user's function."""
