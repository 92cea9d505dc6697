"""Who am I, and where: the environment in, a frozen placement out. No torch."""
