"""The scheduler across processes.

In the parent, `scheduler` is what users hold, and `dispatch` chooses each job's process. Each child
runs `worker`. The two sides share `protocol`.
"""
