"""What the lesson stands on, and a student can skip: the console, files, scores and ranks."""
