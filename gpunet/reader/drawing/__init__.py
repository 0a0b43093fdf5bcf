"""Drawn lines of text to learn from: faces give glyphs, which are laid out and photographed."""
