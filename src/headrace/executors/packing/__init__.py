"""How messages, blocks and exceptions are laid out to leave a process."""
