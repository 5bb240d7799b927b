"""Running compiled schedules: their frames and tables, and the pool of threads."""
