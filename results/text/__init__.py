"""Results as text: for the terminal, exports and CI."""
