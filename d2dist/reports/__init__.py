"""What `plan`, `doctor` and `status` find out. This folder returns data, and `cli/` prints it."""
