"""What a replica does on the host of each of its stages. Hosts share no files, clock or process ids."""
