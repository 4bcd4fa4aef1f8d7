"""The types that the engine and the back ends share: arrays, jobs, batches and ranks."""
