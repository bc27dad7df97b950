"""The command line, and how ranks are started."""
