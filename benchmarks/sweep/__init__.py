"""Every public name, timed beside the fastest thing that a user would otherwise write."""
