"""Deciding which of a model's parameters get Muon, and with which layout."""
