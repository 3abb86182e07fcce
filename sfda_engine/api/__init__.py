"""The jobs that users ask for, shared by the command line and Python."""
