"""Reports in words and tables. It needs neither torch nor matplotlib."""
