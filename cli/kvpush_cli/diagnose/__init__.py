"""`kvpush diagnose`: `collect` reads all that a bug report needs, two modules clean it, and `archive` writes it."""
