"""What the command line and the web page share. None of it needs the user's code."""
