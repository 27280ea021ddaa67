"""Reports as text and tables. This package needs neither torch nor matplotlib."""
