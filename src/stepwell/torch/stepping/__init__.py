"""Handing a torch optimizer's step to the engine, after or during the backward pass."""
