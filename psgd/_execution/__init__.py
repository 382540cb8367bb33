"""How the algorithm is run: batched by shape, cut into tiles, compiled, captured or sharded. It has no maths."""
