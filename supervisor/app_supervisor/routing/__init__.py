"""From a door to a worker and back. Admission, deadlines, keys and redelivery exist once, here."""
