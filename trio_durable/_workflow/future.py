from .nurseries import Future as Future  # MOVED
