"""What every command shares: errors, settings, paths, tables, atomic files, run folders and progress."""
