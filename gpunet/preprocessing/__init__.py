"""Image clean-up: from a picture file to a sample."""
