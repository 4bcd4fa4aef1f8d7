"""Binding a schedule to arrays, running it, and repeating it for as long as nothing changes."""
