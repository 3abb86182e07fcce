"""What a run leaves: its folder, scores, tables and report."""
