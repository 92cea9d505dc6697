"""The train step, its hooks, and the changes that d2dist makes to a config."""
