"""The scheduler across processes.

In the parent, `scheduler` is what users hold, `job` stands for each call, and `dispatch` chooses
its process by `load`. In each child, `worker` runs async functions on a local scheduler, and
`threaded` runs plain ones. The two sides share `functions` and `messages`.
"""
