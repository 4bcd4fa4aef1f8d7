collect_ignore = ["record"]  # Each recorder needs its own system, in an environment of its own.
