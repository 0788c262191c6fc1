"""Running a diffusers pipeline that the user has loaded, on copies of its modules that share their weights."""
