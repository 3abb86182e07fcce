"""The plugin API and nothing else: the hooks, and the types that they get and give."""
