"""From events to a bundle: reading, fitting, evaluation and export."""
