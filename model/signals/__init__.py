"""The ranking signals. Each retrieves candidates and computes features."""
