"""Short programs that use nothing but the public ops."""
