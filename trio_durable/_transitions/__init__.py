"""Every decision about stored state, as plain functions of a transaction.

These functions do no I/O of their own, read no clock but the transaction's, and don't know which
store is behind it. Many share one transaction, so one that refuses a request raises its
`DurableError` before it has changed anything. A store may run them again, so they never change
their arguments, other than records that the transaction gave them.
"""
