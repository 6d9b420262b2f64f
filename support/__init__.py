"""What the commands stand on, and a student can skip: flags, the console, files, sharding."""
