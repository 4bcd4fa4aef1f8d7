"""The graph that records a rule's arithmetic, and the functions that a rule may call.

To trace a rule is to call it with placeholder values that record each operation. This package
imports only the standard library.
"""
