from .groups import Nursery as Nursery  # MOVED
