"""Answer the front's question of where calls wait, and of what could be holding them up."""
