from .calls import AskCall as AskCall  # MOVED
