"""What is asked of the operating system: settings, temporary folders and build tools."""
