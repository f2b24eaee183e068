"""What all image models share: orders, settings, source pictures and files."""
