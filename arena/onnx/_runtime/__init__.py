"""How a session with no store borrows its weights."""
