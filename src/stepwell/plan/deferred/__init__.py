"""The plans by which a deferred table steps and catches its rows up."""
