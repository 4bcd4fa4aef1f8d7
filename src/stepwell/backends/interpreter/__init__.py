"""The reference back end, made of calls into the arrays' own library."""
