"""Plans for deferred tables: embedding tables that update only the rows in each gradient.

The other rows fall behind. Each catches up on the steps that it missed when it is next needed, so
the result equals the dense optimizer's up to rounding.
"""
