"""Parameters that are sharded, copied or flattened over several processes."""
