"""What tools print, read strictly. A reader looks for a few marks first, which is quicker than trying its forms."""
