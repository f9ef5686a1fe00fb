"""The front's child processes, of any kind: their output, memory and exits."""
