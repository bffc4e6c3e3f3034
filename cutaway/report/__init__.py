"""Results, their run directories and their HTML reports. This package never accesses a model."""
