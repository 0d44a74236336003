"""What tools print, read strictly. Each tool has a file."""
