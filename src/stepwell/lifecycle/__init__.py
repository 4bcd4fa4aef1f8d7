"""Everything that an optimizer does between steps, shared by the torch and array front ends."""
