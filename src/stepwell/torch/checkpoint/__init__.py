"""Saving and loading: state dicts, distributed checkpoints and other libraries' files."""
