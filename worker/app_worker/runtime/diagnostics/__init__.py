"""Read a worker's stacks, to say where calls wait and what could be holding them up."""
