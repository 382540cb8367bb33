"""The structures (Kron, dense, low-rank), and the geometries in which they are fitted."""
