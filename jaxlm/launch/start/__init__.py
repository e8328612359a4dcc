"""What was asked for, and the hosts, the lock and the mirror that it takes."""
