"""Running workflow code against a journal. It knows no store: a host carries its appends."""
