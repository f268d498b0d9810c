"""Getting writes to the store: batches, the writer thread, and watches for news."""
