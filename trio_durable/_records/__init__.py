"""What is stored, in format 1. Records are arrays: a later field goes last, with a default."""
