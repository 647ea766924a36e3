"""Other libraries' 2:4 interfaces, with their defaults. Each is imported only on request."""
