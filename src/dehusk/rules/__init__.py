"""Classification of one feature from its name, its payload or the location of a hit."""
