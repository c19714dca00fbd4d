"""What any command needs of its process: errors, devices, other processes and progress."""
