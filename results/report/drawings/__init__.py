"""Every figure, defined once as plain traces. matplotlib and the page both draw these."""
