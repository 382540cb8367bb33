"""One step: options, derivatives, the layout of parameters and state, and the driver."""
