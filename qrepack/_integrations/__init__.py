"""What adapts qrepack to other libraries, or changes them."""
