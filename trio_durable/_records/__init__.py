"""What is stored. Records are arrays: a later field goes last, with a default."""
