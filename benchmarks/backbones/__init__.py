"""The backbones of the runs from scratch, as a monitor with no `layers=` reports them."""
