"""Deferred embedding tables in torch: the parameter, its lookups and its gradient.

A step leaves a deferred table's untouched rows behind, and they are caught up when they are read.
"""
