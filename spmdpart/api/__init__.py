"""Models, and what runs them to check or watch them."""
