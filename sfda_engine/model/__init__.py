"""The adaptable model: building, importing, saving and exporting it."""
