"""The plan, which is the intermediate representation of a network, and lowering to it."""
