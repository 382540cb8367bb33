"""Results as figures and a page."""
