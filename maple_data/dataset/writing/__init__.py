"""Changing a dataset. Every writer goes through `transaction.open_transaction`."""
