"""How each kind of type turns into data and back."""
