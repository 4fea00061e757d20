"""The wrapper: a private copy of the network, precision and layout, guards, state and status."""
