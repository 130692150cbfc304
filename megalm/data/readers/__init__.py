"""Documents from the files that people have. A reader turns one open file into records."""
