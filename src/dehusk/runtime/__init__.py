"""Worker processes, threads, caching, progress display and atomic output."""
