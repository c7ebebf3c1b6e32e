"""Linear SVMs, flat or one for each edge of the taxonomy."""
