"""Linear algebra on stacked tensors."""
