"""A procedurally generated street scene with exact labels."""
