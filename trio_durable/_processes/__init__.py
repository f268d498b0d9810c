"""Child processes that are kept alive, and never outlive their parent. It knows no store."""
