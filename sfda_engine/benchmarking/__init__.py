"""Tasks × methods × seeds, and the table that they fill."""
