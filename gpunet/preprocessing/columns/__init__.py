"""From a table's cells to features: its header, its columns' roles, and their encoding."""
