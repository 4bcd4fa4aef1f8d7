"""What an optimizer does between steps, for torch and for arrays alike."""
