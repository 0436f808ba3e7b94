"""What a process is set to: run options, devices, precision, threads and the allocator."""
