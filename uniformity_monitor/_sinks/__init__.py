"""Where reports and alerts are written."""
