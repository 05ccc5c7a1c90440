"""Finding plugins, holding what they register, and calling it."""
