"""Image reading, datasets, corruptions and stream orders."""
