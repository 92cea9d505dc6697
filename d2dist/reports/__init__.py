"""What `plan`, `doctor` and `status` find out. These functions return data, and `cli/` prints it."""
