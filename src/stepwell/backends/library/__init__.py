"""Work on whole arrays, which the array library does between the fused passes."""
