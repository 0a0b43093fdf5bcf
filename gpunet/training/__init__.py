"""The fit loop, recipes, augmentation and checkpoints."""
