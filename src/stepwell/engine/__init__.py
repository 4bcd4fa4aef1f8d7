"""One step: binding it to arrays, running it, and replaying it while nothing changes."""
