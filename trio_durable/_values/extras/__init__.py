"""Forms for optional packages. Each module is imported only once the user has imported those."""
