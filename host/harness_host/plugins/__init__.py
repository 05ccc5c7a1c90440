"""Finding plugins, and holding and calling what they register."""
