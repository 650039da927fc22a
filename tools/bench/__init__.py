"""`fxmlir bench`: fxmlir, eager and Inductor, taking turns in one run."""
