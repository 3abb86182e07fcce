"""From what the user points at to batches on the device."""
