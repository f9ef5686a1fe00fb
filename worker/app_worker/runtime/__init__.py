"""What runs an app inside a worker. Apps import nothing from here."""
