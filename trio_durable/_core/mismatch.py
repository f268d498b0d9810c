from .recorder import show_arguments as show_arguments  # MOVED
