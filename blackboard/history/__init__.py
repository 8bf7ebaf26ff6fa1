"""What can be learnt from a log alone, with no run and none of the application's code."""
