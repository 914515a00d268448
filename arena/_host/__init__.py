"""What the hosts share. Like them, it uses only the public API of the core."""
