"""Makes pytest put this folder on `sys.path`, so that tests in subfolders and their stages find the shared modules."""
