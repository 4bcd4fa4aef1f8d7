"""Deferred embedding tables in torch: the parameter, its lookups and its gradient."""
