"""Its extension is `tiny._C`."""
