"""`kvpush doctor`: `facts` reads the cluster, `checks` and `capacity` judge it with no I/O, and `report` prints."""
