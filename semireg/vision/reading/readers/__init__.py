"""One reader for each kind of file, and the table that chooses among them."""
